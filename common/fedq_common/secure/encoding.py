"""Tensors and figures as whole numbers, and where each lies in a masked upload.

An upload is little-endian words: parameters, buffers and figures, each in order of name, and then
one figure that is always zero.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedq_common.data.arrays import Array
from fedq_common.secure.charter import Violation, summed_figures
from fedq_common.secure.primitives import mask_bytes
from fedq_common.strategies.base import SCALAR, Strategy
from fedq_common.tensors import Spec, TensorFile, peak, slices
from fedq_protos.secure import Cohort
from fedq_protos.wire import Message

Figures = dict[str, list[Fraction]]
# Each with 1 if it is added, or -1.
MaskKeys = Sequence[tuple[bytes, int]]

_SLICE_ELEMENTS = 2**16
_FIGURE_BYTES, _FIGURE_SCALE, _LARGEST_FIGURE = 32, 2**128, 2**100


class Segment(Message):
    """One tensor of an upload."""

    name: str
    numel: int
    is_complex: bool
    kind: Literal["parameter", "gradient", "buffer"]
    # It is uploaded as a value, and summed as the change from the round's first.
    has_start: bool

    @property
    def scale(self) -> float:
        return 2.0**40 if self.kind == "gradient" else 2.0**30

    @property
    def largest(self) -> float:
        """The weights of a sum add up to 1, so it then fits in 64 bits."""
        return 2.0**62 / self.scale

    @property
    def words(self) -> int:
        """For each element."""
        return 1 + self.is_complex

    def slices(self) -> list[slice]:
        return slices(self.numel, _SLICE_ELEMENTS)

    def change(self, update: TensorFile, start: TensorFile, part: slice) -> Tensor:
        values = as_doubles(update.read(self.name, part))
        if not self.has_start:
            return values
        first = as_doubles(start.read(self.name, part))
        if self.kind == "buffer":  # An attention mask, for one, holds infinities by design.
            return torch.where(values == first, 0, values - first)
        return values.sub_(first)


def as_doubles(values: Tensor) -> Tensor:
    return (torch.view_as_real(values).flatten() if values.is_complex() else values).double()


def uploaded_specs(
    weights: Mapping[str, Spec], parameters: Collection[str], strategy: Strategy
) -> dict[str, Spec]:
    return {**weights} | strategy.further_specs({name: weights[name] for name in parameters})


def segments_of(
    weights: Mapping[str, Spec], parameters: Collection[str], strategy: Strategy
) -> list[Segment]:
    buffers, segments = weights.keys() - parameters, []
    for name, spec in uploaded_specs(weights, parameters, strategy).items():
        is_wide = name in buffers or (name not in weights and name.startswith(f"{SCALAR}/"))
        kind = "gradient" if strategy.uploads == "gradients" else "parameter"
        segments.append(
            Segment(
                name=name,
                numel=spec.numel,
                is_complex=spec.dtype.is_complex,
                kind="buffer" if is_wide else kind,
                has_start=name in buffers or (name in weights and strategy.uploads == "weights"),
            )
        )
    return sorted(segments, key=lambda each: (each.kind == "buffer", each.name))


class Inspection(NamedTuple):
    is_narrow: bool
    # What brings the change of its parameters within the bound.
    clipping: float


def inspect(
    segments: Iterable[Segment], update: TensorFile, start: TensorFile, clip: float | None
) -> Inspection:
    """Raises Violation for an update that cannot be summed. That names a tensor, and no value."""
    widest = squares = 0.0
    for segment in segments:
        for change in (segment.change(update, start, part) for part in segment.slices()):
            if not (most := peak(change)) <= segment.largest:
                raise Violation(
                    f"tensor {segment.name!r} holds NaN, or changed too much to be summed"
                )
            if segment.kind != "buffer":
                widest, squares = (
                    max(widest, most),
                    squares + (change.dot(change).item() if clip else 0),
                )
    clipping = clip / max(clip, math.sqrt(squares)) if clip else 1.0
    return Inspection(widest * clipping <= 1, clipping)


def quantised(change: Tensor, weight: float, scale: float, *, toward_zero: bool = False) -> Array:
    """It spoils `change`."""
    change *= weight * scale
    return (change.trunc_() if toward_zero else change.round_()).long().numpy()


def fixed_point(figures: Figures) -> dict[str, list[int]]:
    for name in (name for name, its in figures.items() if max(map(abs, its)) > _LARGEST_FIGURE):
        raise Violation(f"the figure {name!r} is too large to be summed")
    return {name: [round(each * _FIGURE_SCALE) for each in its] for name, its in figures.items()}


class UploadLayout:
    def __init__(self, segments: Sequence[Segment], cohort: Cohort) -> None:
        self.segments = {each.name: each for each in segments}
        self._is_narrow = all(each.is_narrow for each in cohort.receipts)
        self._offsets, self._figures_offset = {}, 0
        for each in segments:
            self._offsets[each.name] = self._figures_offset
            self._figures_offset += each.numel * each.words * self.word(each).itemsize
        self._figures = summed_figures(cohort)
        self._figure_words = sum(self._figures.values()) + 1
        self.size = self._figures_offset + self._figure_words * _FIGURE_BYTES

    def word(self, segment: Segment) -> np.dtype[np.signedinteger]:
        """NumPy's sums wrap around, which is the modulus."""
        return np.dtype("<i4" if self._is_narrow and segment.kind == "parameter" else "<i8")

    def place(self, segment: Segment, part: slice) -> tuple[int, int]:
        """Its offset and size, in bytes."""
        elements, each = range(segment.numel)[part], segment.words * self.word(segment).itemsize
        return self._offsets[segment.name] + elements.start * each, len(elements) * each

    def apply_masks(self, words: Array, keys: MaskKeys, segment: Segment, part: slice) -> None:
        for key, sign in keys:
            mask = np.frombuffer(mask_bytes(key, *self.place(segment, part)), words.dtype)
            (np.add if sign > 0 else np.subtract)(words, mask, out=words)

    @property
    def place_of_figures(self) -> tuple[int, int]:
        return self._figures_offset, self._figure_words * _FIGURE_BYTES

    def figure_words(self, figures: Mapping[str, list[int]]) -> list[int]:
        """Zeros stand for any that it lacks."""
        parts = (
            figures[name] if len(figures.get(name, ())) == length else [0] * length
            for name, length in self._figures.items()
        )
        return [*(each for part in parts for each in part), 0]

    def add_figures(self, parts: Iterable[Iterable[int]], keys: MaskKeys) -> bytes:
        masks = (
            [sign * each for each in words_in(mask_bytes(key, *self.place_of_figures))]
            for key, sign in keys
        )
        totals = map(sum, zip(*parts, *masks, strict=True))
        return b"".join(
            (each % 256**_FIGURE_BYTES).to_bytes(_FIGURE_BYTES, "little") for each in totals
        )

    def figures_in(self, unmasked: bytes) -> Figures | None:
        """None unless every mask has gone."""
        words = words_in(unmasked)
        figures = {
            name: [Fraction(next(words), _FIGURE_SCALE) for _ in range(length)]
            for name, length in self._figures.items()
        }
        return None if next(words) else figures


def words_in(figures: bytes | memoryview) -> Iterator[int]:
    for start in range(0, len(figures), _FIGURE_BYTES):
        yield int.from_bytes(figures[start : start + _FIGURE_BYTES], "little", signed=True)
