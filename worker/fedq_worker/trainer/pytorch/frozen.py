"""A replica's frozen tensors, which a model may write to although no optimizer does."""

from collections import defaultdict
from itertools import compress

import torch
from torch import Tensor

from fedq_common.tensors import Tensors

# Up to here a second copy on the device costs less than asking whether the first has changed.
_SMALL_BYTES = 2**26
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class FrozenWeights:
    """Puts them back for each client. LoRA layers, for one, may add to them in eval mode."""

    def __init__(self, live: Tensors, saved: Tensors) -> None:
        """`saved` may be mapped from a file, and is kept."""
        copy_tensors(saved, into=live)
        self._live = live
        if sum(each.nbytes for each in live.values()) <= _SMALL_BYTES:
            self._saved = {name: each.detach().clone() for name, each in live.items()}
            self._checksums = None
        else:
            self._saved, self._checksums = saved, checksums(live)

    def written(self) -> list[str]:
        """The names of those that are no longer as they were saved."""
        if not self._live:
            return []
        saved = checksums(self._saved) if self._checksums is None else self._checksums
        return list(compress(self._live, checksums(self._live).ne(saved).tolist()))

    def restore(self) -> None:
        if self._checksums is None or not checksums(self._live).equal(self._checksums):
            copy_tensors(self._saved, into=self._live)


def checksums(tensors: Tensors) -> Tensor:
    """Of their bits, since a write through `.data` leaves a tensor's version as it is."""
    words = (each.detach().view(_WORDS[each.element_size()]) for each in tensors.values())
    return torch.stack([each.sum(dtype=each.dtype).long() for each in words])


@torch.no_grad()
def copy_tensors(source: Tensors, into: Tensors) -> None:
    # A GPU copies a list in one launch only if all of it has one dtype and one layout.
    kinds = defaultdict[object, list[str]](list)
    for name, tensor in into.items():
        kinds[tensor.dtype, tensor.is_contiguous()].append(name)
    for names in kinds.values():
        torch._foreach_copy_([into[name] for name in names], [source[name] for name in names])
