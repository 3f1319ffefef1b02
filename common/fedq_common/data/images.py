"""Folders of images, with a sub-folder for each class."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from pathlib import Path
from typing import ClassVar

import numpy as np
import structlog
from PIL import Image

from fedq_common.data.arrays import Array, Spill
from fedq_common.data.columns import INPUT, TARGET
from fedq_common.data.labels import Classes, noted, tidy
from fedq_common.data.pixels import FORMATS, MODES, Unfit, picture_in
from fedq_common.data.table import Table
from fedq_common.errors import InvalidInput, one_line
from fedq_protos.data import PREDICT, Layout, ReadOptions

log = structlog.get_logger()

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
# Clutter too, unless one is a folder of images: documents have such classes.
_PAPERS = {"license", "readme"}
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
        return [file for folder in self.folders for file in files_under(folder)]

    def inspect(self, reading: ReadOptions) -> Layout:
        names = [tidy(folder.name) for folder in self.folders]
        if reading.classes is not None:
            names = [reading.classes[index] for index in self._indices(reading.classes)]
        return Layout(classes=sorted(set(names)))

    def read(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        files = [list(files_under(folder)) for folder in self.folders]
        y = np.repeat(self._indices(layout.classes or []), [len(each) for each in files])
        x = Pictures(self.path).stack(chain(*files), reading, scratch)
        return Table(str(self.path), {INPUT: x, TARGET: y}, 255.0)

    def read_inputs(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        x = Pictures(self.path).stack(files_under(self.path), reading, scratch)
        return Table(str(self.path), {INPUT: x}, 255.0)

    def _indices(self, classes: list[str]) -> Array:
        def complain(position: int, cause: str) -> InvalidInput:
            return InvalidInput(f"{self.path}, sub-folder {position + 1} by name: {cause}")

        return Classes(classes, complain).indices([folder.name for folder in self.folders])


class Pictures:
    """Decodes the images under one folder into an array on disk."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def stack(self, files: Iterator[Path], reading: ReadOptions, scratch: Path) -> Array:
        shape = reading.shape
        if shape is not None and (len(shape) != 3 or shape[0] not in MODES):
            raise InvalidInput(
                f"{self.path}: for images, `shape` is [channels, height, width], "
                f"with 1, 3 or 4 channels, not {shape}"
            )
        x = Spill(scratch)
        x.append(np.empty((0, *(shape or (3, 1, 1))), np.uint8))
        depths, transparent, blank = set(), 0, 0
        for file in files:
            with self.blaming(file, x.rows):
                pixels, bits, loses_alpha, is_only_alpha = picture_in(
                    file, shape, reading.divide_by
                )
            depths.add(bits)
            transparent, blank = transparent + loses_alpha, blank + is_only_alpha
            if reading.divide_by not in (None, 255) and len(depths) > 1:
                cause = (
                    f"is {bits}-bit, unlike those before it, so one `divide_by` cannot suit all; "
                    "without that key, 8-bit and 16-bit images both run from 0 to 1"
                )
                raise self._complaint(file, x.rows, cause)
            if x.rows and pixels.shape != x.row_shape:
                cause = (
                    "differs in size from those before it; "
                    "set `shape` = [channels, height, width] to resize them all"
                )
                raise self._complaint(file, x.rows, cause)
            x.append(pixels[None])
        if blank and blank == x.rows:
            raise InvalidInput(
                f"{self.path}: each image is of one colour and drawn in its transparency; "
                "set `shape` = [4, height, width] to keep that"
            )
        if transparent:
            log.warning(
                "transparency is dropped; `shape` = [4, height, width] would keep it",
                folder=str(self.path),
            )
        if _hides_images(self.path):
            log.warning(
                "images are skipped under names that start with a dot", folder=str(self.path)
            )
        return x.finish()

    @contextmanager
    def blaming(self, file: Path, row: int) -> Iterator[None]:
        try:
            yield
        except Unfit as error:
            raise self._complaint(file, row, str(error)) from None
        except Image.DecompressionBombError:
            raise self._complaint(file, row, "has too many pixels") from None
        except (OSError, SyntaxError, ValueError, EOFError) as error:
            cause = f"is unreadable, damaged, or none of {', '.join(FORMATS)}"
            raise noted(self._complaint(file, row, cause), one_line(error)) from None

    def _complaint(self, file: Path, row: int, cause: str) -> InvalidInput:
        return noted(InvalidInput(f"{self.path}: file {row + 1} by name {cause}"), str(file))


@cache
def _suffixes() -> set[str]:
    return {suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS}


def _entries(folder: Path) -> list[Path]:
    return [
        entry
        for entry in sorted(folder.iterdir())
        if not entry.name.startswith(".")
        and entry.name.lower() not in _CLUTTER
        and (entry.name.lower() not in _PAPERS or _holds_images(entry))
    ]


def _holds_images(folder: Path) -> bool:
    return folder.is_dir() and any(f.suffix.lower() in _suffixes() for f in folder.rglob("*"))


def _hides_images(folder: Path) -> bool:
    """Other than the copies that macOS and Jupyter leave."""
    hidden = (entry for entry in folder.glob(".[!_]*") if entry.name != ".ipynb_checkpoints")
    return any(
        entry.suffix.lower() in _suffixes() or _holds_images(entry) for entry in hidden
    ) or any(_hides_images(entry) for entry in _entries(folder) if entry.is_dir())


def files_under(folder: Path) -> Iterator[Path]:
    for entry in _entries(folder):
        if entry.is_dir():
            yield from files_under(entry)
        elif entry.suffix.lower() not in _NOTES:
            yield entry
