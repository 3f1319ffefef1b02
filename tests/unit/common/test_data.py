import numpy as np
import pytest

from fedq_common.data.partitions import partition
from fedq_common.errors import InvalidInput
from fedq_protos.sources import Dirichlet, Iid, KLabels

LABELS = np.random.default_rng(0).permutation(np.arange(60_000) % 10)


def is_exact_cover(parts):
    return np.array_equal(np.sort(np.concatenate(parts)), np.arange(len(LABELS)))


def largest_class_share(parts):
    return np.mean([np.bincount(LABELS[part]).max() / len(part) for part in parts if len(part)])


def test_iid_parts_are_even_in_size_and_in_classes():
    parts = partition(LABELS, 7, Iid(), seed=0)

    assert is_exact_cover(parts)
    assert {len(part) for part in parts} == {8571, 8572}
    assert largest_class_share(parts) < 0.11


def test_a_lower_alpha_gives_more_lopsided_clients():
    splits = [partition(LABELS, 100, Dirichlet(alpha=alpha), seed=0) for alpha in (100, 0.5, 0.1)]

    assert all(map(is_exact_cover, splits))
    assert all(len(part) for parts in splits for part in parts)
    even, middling, harsh = map(largest_class_share, splits)
    assert even < 0.15 < middling < 0.5 < harsh


def test_a_split_too_harsh_for_the_minimum_size_says_so_instead_of_looping():
    with pytest.raises(InvalidInput, match="minimum client size of 1 cannot be met"):
        partition(LABELS, 100, Dirichlet(alpha=0.01), seed=0)

    assert is_exact_cover(partition(LABELS, 100, Dirichlet(alpha=0.01, min_size=0), seed=0))


@pytest.mark.parametrize(("clients", "k"), [(10, 1), (4, 3), (37, 2), (1, 10)])
def test_each_client_holds_exactly_k_labels(clients, k):
    parts = partition(LABELS, clients, KLabels(k=k), seed=0)

    assert is_exact_cover(parts)
    assert [len(set(LABELS[part])) for part in parts] == [k] * clients


@pytest.mark.parametrize("k", [2, 11])
def test_a_k_that_cannot_cover_the_classes_is_refused(k):
    with pytest.raises(InvalidInput, match="k must be between 3 and 10"):
        partition(LABELS, 4, KLabels(k=k), seed=0)


def test_continuous_targets_cannot_be_split_by_label():
    with pytest.raises(InvalidInput, match="needs one class label"):
        partition(LABELS + 0.5, 4, Dirichlet(), seed=0)


@pytest.mark.parametrize("how", [Iid(), Dirichlet(), KLabels()], ids=lambda how: how.name)
def test_the_seed_alone_decides_the_split(how):
    first, again, other = (partition(LABELS, 10, how, seed)[0].tolist() for seed in (1, 1, 2))

    assert first == again != other
