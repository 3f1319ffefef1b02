"""Tensors that are distinct objects over the same memory, as `b.data = a.data.t()` makes them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations

import torch
from torch import Tensor


def sharing_groups(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Each group has one storage, in which some of its tensors overlap."""
    return [group for group in _by_storage(tensors) if any(overlapping(group))]


def overlapping(tensors: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    for group in _by_storage(tensors):
        yield from (pair for pair in combinations(group, 2) if _overlap(*pair))


def copy_together(group: list[Tensor], device: torch.device | str) -> list[Tensor]:
    """Copies that overlap as these do."""
    first = group[0].detach()
    whole = first.as_strided([first.untyped_storage().nbytes() // first.element_size()], [1], 0)
    copy = whole.to(device, copy=True)
    return [copy.as_strided(each.shape, each.stride(), each.storage_offset()) for each in group]


def _by_storage(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    groups = defaultdict[object, list[Tensor]](list)
    for tensor in dict.fromkeys(tensors):
        is_plain = tensor.layout is torch.strided and not torch.nn.parameter.is_lazy(tensor)
        if is_plain and tensor.numel():
            groups[tensor.untyped_storage().data_ptr(), tensor.dtype].append(tensor)
    return [group for group in groups.values() if len(group) > 1]


def _overlap(first: Tensor, second: Tensor) -> bool:
    ours, theirs = _span(first), _span(second)
    if ours.stop <= theirs.start or theirs.stop <= ours.start:
        return False
    # Columns of one matrix lie between each other, and share nothing.
    marks = torch.zeros(max(ours.stop, theirs.stop), dtype=torch.bool)
    marks.as_strided(first.shape, first.stride(), ours.start).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), theirs.start).any())


def _span(tensor: Tensor) -> range:
    start = int(tensor.storage_offset())
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return range(start, start + 1 + sum((size - 1) * stride for size, stride in steps))
