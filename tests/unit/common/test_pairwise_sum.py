import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from fedq_common.updates.pairwise_sum import PairwiseSum

VALUES = torch.randn(64, 200, generator=torch.Generator().manual_seed(0)).exp() ** 3
positions = st.sets(st.integers(0, 63), min_size=1).map(sorted)


def pairwise(leaves):
    folding = PairwiseSum()
    for position, value in leaves:
        folding.add(position, value.clone())
    return folding.total()


def tree_sum(present, start, size):
    """The definition, written the slow way."""
    if size == 1:
        return VALUES[start] if start in present else None
    halves = [tree_sum(present, first, size // 2) for first in (start, start + size // 2)]
    left, right = halves
    return right if left is None else left if right is None else left + right


def test_neighbours_are_added_first():
    # In float32 2^24 + 1 is 2^24 again, so adding from left to right would lose both ones.
    assert pairwise(enumerate(torch.tensor([2.0**24, 0, 1, 1]))).item() == 2**24 + 2


@given(positions)
def test_the_fold_is_the_pairwise_tree_over_positions(present):
    assert torch.equal(pairwise((p, VALUES[p]) for p in present), tree_sum(present, 0, 64))


@given(positions, st.sampled_from([2, 4, 8, 32]))
def test_summing_aligned_groups_first_changes_no_bit(present, size):
    groups = [list(group) for _, group in itertools.groupby(present, lambda p: p // size)]
    partial_sums = [(group[0], pairwise((p, VALUES[p]) for p in group)) for group in groups]

    assert torch.equal(pairwise(partial_sums), tree_sum(present, 0, 64))
