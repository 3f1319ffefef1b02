"""What happens to an update between a strategy and the wire, as one ordered list.

A worker encodes with each step in turn, and the coordinator decodes with them in reverse.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

from torch import Tensor

from fedq_common.tensors import Spec, Tensors
from fedq_common.updates.compression import approximate, with_error_feedback
from fedq_common.updates.packing import pack_all, unpack_all
from fedq_protos.tasks import Compression

if TYPE_CHECKING:
    from fedq_common.strategies.base import Strategy

# The round's first parameters, one at a time, so that a coordinator need not hold them.
Start = Iterable[tuple[str, Tensor]]


class UpdateTransform(Protocol):
    """An update that passes through any of these travels singly, and not in a group's sum."""

    def encode(self, update: Tensors, start: Start, residual: Tensors) -> Tensors:
        """What is left in `residual` is there in the client's next round."""

    def decode(self, update: Tensors, start: Start, specs: Mapping[str, Spec]) -> Tensors:
        """Raises ValueError."""


class _Delta:
    def encode(self, update: Tensors, start: Start, residual: Tensors) -> Tensors:
        return update | {name: update[name] - first for name, first in start}

    def decode(self, update: Tensors, start: Start, specs: Mapping[str, Spec]) -> Tensors:
        for name, first in start:
            update[name] += first
        return update


class _Approximate(NamedTuple):
    settings: Compression

    def encode(self, update: Tensors, start: Start, residual: Tensors) -> Tensors:
        kept = residual if self.settings.error_feedback else {}
        return with_error_feedback(partial(approximate, self.settings), update, kept)

    def decode(self, update: Tensors, start: Start, specs: Mapping[str, Spec]) -> Tensors:
        return update


class _Pack:
    def encode(self, update: Tensors, start: Start, residual: Tensors) -> Tensors:
        return pack_all(update)

    def decode(self, update: Tensors, start: Start, specs: Mapping[str, Spec]) -> Tensors:
        return unpack_all(update, specs)


def transforms_of(strategy: "Strategy", compression: Compression | None) -> list[UpdateTransform]:
    if not compression:
        return [_Pack()] if strategy.compresses else []
    delta: list[UpdateTransform] = [_Delta()] if strategy.uploads == "weights" else []
    return [*delta, _Approximate(compression), _Pack()]
