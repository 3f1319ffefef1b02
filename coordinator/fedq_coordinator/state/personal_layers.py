"""Reading clients' personal layers out of their state, for the output files."""

from collections import defaultdict
from collections.abc import Iterator

from fedq_common.tensors import Tensors, under
from fedq_common.updates.pairwise_sum import PairwiseSum, is_averaged, weighted
from fedq_coordinator.state.store import StoredRun
from fedq_protos.names import POOL


def personal_layers(run: StoredRun) -> Iterator[tuple[str, Tensors]]:
    """Of each client of the pool that has trained, one at a time."""
    for client, progress in run.clients.items():
        if run.plan.blueprint.personal and progress.state and run.plan.clients[client].site == POOL:
            yield client, under("personal", run.blobs.load(progress.state))


def mean_personal_layers(run: StoredRun) -> Tensors:
    """Weighted by the clients' sizes: a start for a client that has none of its own."""
    layers = run.blobs.load(run.plan.blueprint.personal)
    sums, rows = defaultdict[str, PairwiseSum](PairwiseSum), 0
    for position, (client, own) in enumerate(personal_layers(run)):
        rows += (size := run.plan.clients[client].rows)
        for name, value in own.items():
            sums[name].add(position, weighted(value, size))
    for name, pairwise in sums.items():
        total = pairwise.total()
        layers[name].copy_(total / rows if is_averaged(total.dtype) else total)
    return layers
