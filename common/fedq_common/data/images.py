"""Folders of images, with a sub-folder for each class."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import ClassVar

import numpy as np
from PIL import Image, ImageOps

from fedq_common.data.arrays import Array, Spill
from fedq_common.data.columns import INPUT, TARGET
from fedq_common.data.labels import Classes, noted, tidy
from fedq_common.data.table import Table
from fedq_common.errors import InvalidInput, one_line
from fedq_protos.data import PREDICT, Layout, ReadOptions

# Not all that Pillow knows: for some others it starts another program.
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r", "license", "readme"}
_NOTES = {".csv", ".json", ".md", ".txt", ".xml", ".yaml", ".yml"}


class ImageFolder:
    """A reader of a folder of images for each class. It decodes them into a table on disk."""

    kind: ClassVar[str] = "a folder of images"
    foreign_keys: ClassVar[tuple[str, ...]] = ("label", "sample_weight", "features", "decimal")

    def __init__(self, path: Path, split: str) -> None:
        self.path = path
        entries = _entries(path)
        self.folders = [entry for entry in entries if entry.is_dir()]
        if split != PREDICT:
            self._require_classes(entries)

    def _require_classes(self, entries: list[Path]) -> None:
        path = self.path
        if not self.folders:
            raise InvalidInput(
                f"{path} holds neither a sub-folder of images for each class "
                "nor IDX files named like train-images-idx3-ubyte"
            )
        if loose := [f for f in entries if f.suffix.lower() in _suffixes() and not f.is_dir()]:
            complaint = InvalidInput(f"{path} holds images outside its sub-folders, with no class")
            raise noted(complaint, str(loose[0]))
        for folder in self.folders:
            if folder.name.lower() == "train" and any(map(Path.is_dir, _entries(folder))):
                raise InvalidInput(f"{path} holds splits, not classes; name one, such as {folder}")

    def files(self) -> list[Path]:
        return [file for folder in self.folders for file in _files_under(folder)]

    def inspect(self, reading: ReadOptions) -> Layout:
        names = [tidy(folder.name) for folder in self.folders]
        if reading.classes is not None:
            names = [reading.classes[index] for index in self._indices(reading.classes)]
        return Layout(classes=sorted(set(names)))

    def read(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        files = [list(_files_under(folder)) for folder in self.folders]
        y = np.repeat(self._indices(layout.classes or []), [len(each) for each in files])
        x = self._stack(chain(*files), reading.shape, scratch)
        return Table(str(self.path), {INPUT: x, TARGET: y}, 255.0)

    def read_inputs(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        x = self._stack(_files_under(self.path), reading.shape, scratch)
        return Table(str(self.path), {INPUT: x}, 255.0)

    def _stack(self, files: Iterator[Path], shape: list[int] | None, scratch: Path) -> Array:
        if shape is not None and (len(shape) != 3 or shape[0] not in _MODES):
            raise InvalidInput(
                f"{self.path}: for images, `shape` is [channels, height, width], "
                f"with 1, 3 or 4 channels, not {shape}"
            )
        x = Spill(scratch)
        x.append(np.empty((0, *(shape or (3, 1, 1))), np.uint8))
        for file in files:
            pixels = self._pixels(file, x.rows, shape)
            if x.rows and pixels.shape != x.row_shape:
                cause = (
                    "differs in size from those before it; "
                    "set `shape` = [channels, height, width] to resize them all"
                )
                raise self._complaint(file, x.rows, cause)
            x.append(pixels[None])
        return x.finish()

    def _indices(self, classes: list[str]) -> Array:
        def complain(position: int, cause: str) -> InvalidInput:
            return InvalidInput(f"{self.path}, sub-folder {position + 1} by name: {cause}")

        return Classes(classes, complain).indices([folder.name for folder in self.folders])

    def _pixels(self, file: Path, row: int, shape: list[int] | None) -> Array:
        try:
            with Image.open(file, formats=_FORMATS) as image:
                # A camera's JPEG may carry a preview as a second frame.
                if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
                    raise self._complaint(file, row, "has several frames")
                if image.mode in ("I", "F"):
                    raise self._complaint(file, row, "has 32-bit pixels, whose range is unknown")
                return _decoded(image, shape)
        except Image.DecompressionBombError:
            raise self._complaint(file, row, "has too many pixels") from None
        except (OSError, SyntaxError, ValueError, EOFError) as error:
            cause = f"is unreadable, damaged, or none of {', '.join(_FORMATS)}"
            raise noted(self._complaint(file, row, cause), one_line(error)) from None

    def _complaint(self, file: Path, row: int, cause: str) -> InvalidInput:
        return noted(InvalidInput(f"{self.path}: file {row + 1} by name {cause}"), str(file))


def _decoded(image: Image.Image, shape: list[int] | None) -> Array:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow's conversion would clip at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "P":  # Pillow warns when it drops a palette's transparency.
        image = image.convert("RGBA")
    image = image.convert(_MODES[shape[0] if shape else 3])
    if shape:
        image = image.resize((shape[2], shape[1]), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _suffixes() -> set[str]:
    return {suffix for suffix, kind in Image.registered_extensions().items() if kind in _FORMATS}


def _entries(folder: Path) -> list[Path]:
    return [
        entry
        for entry in sorted(folder.iterdir())
        if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER
    ]


def _files_under(folder: Path) -> Iterator[Path]:
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files_under(entry)
        elif entry.suffix.lower() not in _NOTES:
            yield entry
