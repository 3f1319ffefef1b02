"""A folder of images, and beside it a folder with a mask of the same name for each."""

from pathlib import Path
from typing import ClassVar

import numpy as np
from PIL import Image, ImageOps

from fedq_common.data.arrays import Array, Spill, converted
from fedq_common.data.columns import INPUT, TARGET
from fedq_common.data.images import ImageFolder, Pictures, files_under
from fedq_common.data.labels import noted, tidy
from fedq_common.data.pixels import FORMATS, Unfit
from fedq_common.data.table import Table
from fedq_common.errors import InvalidInput
from fedq_protos.data import Layout, ReadOptions
from fedq_protos.sources import ImagesAndMasks

_WHITE = 255


class MaskedImages:
    """A mask holds each pixel's class, or is black and white for the classes 0 and 1."""

    kind: ClassVar[str] = "images with masks"
    foreign_keys: ClassVar[tuple[str, ...]] = ImageFolder.foreign_keys

    def __init__(self, place: ImagesAndMasks) -> None:
        self._images, self._masks = Pictures(Path(place.images)), Pictures(Path(place.masks))
        self._binary = place.binary

    def files(self) -> list[Path]:
        return [file for pair in self._pairs() for file in pair]

    def inspect(self, reading: ReadOptions) -> Layout:
        return Layout(classes=reading.classes if self._pairs() else [])

    def read(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        if layout.classes and reading.classes not in (None, layout.classes):
            raise InvalidInput(f"{self._masks.path}: its masks number `classes` in another order")
        pairs = self._pairs()
        x = self._images.stack((image for image, _ in pairs), reading, scratch)
        masks, is_black_and_white = Spill(scratch), True
        masks.append(np.empty((0, *x.shape[2:]), np.uint8))
        for row, (image, file) in enumerate(pairs):
            with self._masks.blaming(file, row):
                mask = self._mask(file, image, x.shape[2:])
            is_black_and_white &= bool(((mask == 0) | (mask == _WHITE)).all())
            masks.append(mask[None])
        y = masks.finish()
        if self._binary is None and is_black_and_white:
            y = converted(y, lambda part: part // _WHITE, scratch)
        return Table(str(self._images.path), {INPUT: x, TARGET: y}, 255.0)

    def read_inputs(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        x = self._images.stack(files_under(self._images.path), reading, scratch)
        return Table(str(self._images.path), {INPUT: x}, 255.0)

    def _pairs(self) -> list[tuple[Path, Path]]:
        images, masks = _by_name(self._images.path), _by_name(self._masks.path)
        for folder, own, other, lacked in (
            (self._images.path, images, masks, f"mask in {self._masks.path}"),
            (self._masks.path, masks, images, f"image in {self._images.path}"),
        ):
            if lone := [file for name, file in own.items() if name not in other]:
                complaint = InvalidInput(
                    f"{folder}: {len(lone)} of its {len(own)} files have no {lacked} "
                    "whose name is the same but for its suffix"
                )
                raise noted(complaint, f"The first is {lone[0]}.")
        return [(file, masks[name]) for name, file in images.items()]

    def _mask(self, file: Path, its_image: Path, size: tuple[int, ...]) -> Array:
        with Image.open(file, formats=FORMATS) as opened:
            if getattr(opened, "n_frames", 1) > 1:
                raise Unfit("has several frames")
            if opened.format == "JPEG" and not self._binary:
                raise Unfit(
                    "is a JPEG, which blurs the classes' numbers; save it as PNG, "
                    "or set binary = true if it is black and white"
                )
            mask = ImageOps.exif_transpose(opened)
        with Image.open(its_image, formats=FORMATS) as image:
            if ImageOps.exif_transpose(image).size != mask.size:
                raise Unfit("differs in size from its image")
        mask = mask.resize((size[1], size[0]), Image.Resampling.NEAREST)
        if _has_two_colours(mask):
            return np.asarray(mask.convert("L")).clip(max=_WHITE if self._binary is None else 1)
        values = _classes_in(mask)
        if not self._binary:
            return values
        if 1 < values.max() <= _WHITE // 2:
            raise Unfit("has no white but several greys, as classes are; remove binary = true")
        # Grey is what compression or smoothing has left along an edge.
        return (values > (_WHITE // 2 if values.max() > 1 else 0)).astype(np.uint8)


def _by_name(folder: Path) -> dict[str, Path]:
    if not folder.is_dir():
        raise InvalidInput(f"{folder} does not exist, or is not a folder")
    files: dict[str, Path] = {}
    for file in files_under(folder):
        name = tidy(file.relative_to(folder).with_suffix("").as_posix())
        if files.setdefault(name, file) != file:
            complaint = InvalidInput(f"{folder} has two files whose names differ only in suffix")
            raise noted(complaint, str(file))
    return files


def _has_two_colours(mask: Image.Image) -> bool:
    """Black and white, saved more compactly. Any other palette's indices are classes."""
    palette = np.reshape(mask.getpalette() or [], (-1, 3)).tolist()
    is_black_and_white = all(colour in ([0] * 3, [_WHITE] * 3) for colour in palette)
    return mask.mode == "1" or (
        mask.mode == "P" and is_black_and_white and np.asarray(mask).max() < 2
    )


def _classes_in(mask: Image.Image) -> Array:
    values = np.asarray(mask)
    if values.ndim == 3:
        if mask.mode != "LA" and (values[..., :3] != values[..., :1]).any():
            raise Unfit("is in colour; save each pixel's class as its grey value or palette index")
        if mask.mode.endswith("A") and (values[..., -1] != _WHITE).any():
            raise Unfit("is partly transparent; save each pixel's class as its grey value")
        values = values[..., 0]
    if values.dtype.kind == "f" and not (values == values.round()).all():
        raise Unfit("holds fractions, where a mask holds each pixel's class")
    return values if values.dtype == np.uint8 else values.astype(np.int32)
