"""Dividing one set of examples among clients. Each example goes to exactly one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedq_common.errors import InvalidInput
from fedq_common.seeds import derive_seed
from fedq_protos.sources import Dirichlet, Iid, KLabels, Partition

Rows = NDArray[np.intp]

_DIRICHLET_DRAWS = 100


def partition(labels: NDArray[Any], clients: int, how: Partition, seed: int) -> list[Rows]:
    """Each client's row numbers, in the file's order."""
    if clients > len(labels):
        raise InvalidInput(f"{len(labels)} examples cannot be split over {clients} clients")
    rng = np.random.default_rng(derive_seed(seed, "partition"))
    if isinstance(how, Iid):
        return [np.sort(part) for part in np.array_split(rng.permutation(len(labels)), clients)]

    classes = [rng.permutation(rows) for rows in _rows_by_class(labels, how.name)]
    sizes = np.array([len(rows) for rows in classes])
    if isinstance(how, Dirichlet):
        counts = _dirichlet_counts(sizes, clients, how, rng)
    else:
        counts = _k_labels_counts(sizes, clients, how, rng)
    pieces = [np.split(rows, row.cumsum()[:-1]) for rows, row in zip(classes, counts, strict=True)]
    return [np.sort(np.concatenate(held)) for held in zip(*pieces, strict=True)]


def _rows_by_class(labels: NDArray[Any], scheme: str) -> list[Rows]:
    if labels.ndim == 2 and np.allclose(labels.sum(1), 1) and labels.shape[1] > 1:
        labels = labels.argmax(1)
    if labels.size != len(labels) or (labels != np.round(labels * 1.0)).any():
        raise InvalidInput(f"a {scheme} partition needs one class label for each example")
    _, sizes = np.unique(labels, return_counts=True)
    return np.split(np.argsort(labels.ravel(), kind="stable"), sizes.cumsum()[:-1])


def _dirichlet_counts(sizes: Rows, clients: int, how: Dirichlet, rng: np.random.Generator) -> Rows:
    """Examples by class and client: each class is dealt out by its own Dirichlet draw."""
    for _ in range(_DIRICHLET_DRAWS):
        shares = rng.dirichlet(np.full(clients, how.alpha), size=len(sizes))
        cuts = np.rint(shares.cumsum(1) * sizes[:, None]).astype(np.intp)
        counts: Rows = np.diff(cuts, prepend=0)
        if counts.sum(0).min() >= how.min_size:
            return counts
    raise InvalidInput(
        f"the minimum client size of {how.min_size} cannot be met: each of {_DIRICHLET_DRAWS} "
        f"Dirichlet draws with alpha {how.alpha} left one of the {clients} clients with fewer "
        "examples; raise `alpha`, use fewer clients or lower `min_size`"
    )


def _k_labels_counts(sizes: Rows, clients: int, how: KLabels, rng: np.random.Generator) -> Rows:
    """Examples by class and client: each client holds k classes, shared evenly by their holders."""
    if not how.k <= len(sizes) <= how.k * clients:
        raise InvalidInput(
            f"{clients} clients with k = {how.k} labels each cannot share {len(sizes)} classes: "
            f"k must be between {-(-len(sizes) // clients)} and {len(sizes)}"
        )
    holds = np.zeros((len(sizes), clients), bool)
    for client in range(clients):
        # The least held classes first, so that none is left out.
        holds[np.lexsort((rng.random(len(sizes)), holds.sum(1)))[: how.k], client] = True
    share, left_over = np.divmod(sizes, holds.sum(1))
    if share.min() == 0:
        raise InvalidInput(f"a class has too few examples for {clients} clients with k = {how.k}")
    counts: Rows = holds * (share[:, None] + (holds.cumsum(1) <= left_over[:, None]))
    return counts
