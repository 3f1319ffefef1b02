"""Examples from files of any format.

Messages travel from private sites to the coordinator, so they name the file, column and row but
never a value or an image's name. Such detail is attached as a note, to be shown only locally.
"""

import gzip
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedq_common.data.archives import Npz, Safetensors
from fedq_common.data.columns import input_columns
from fedq_common.data.delimited import Delimited
from fedq_common.data.idx import IMAGES_NAME, Idx
from fedq_common.data.images import ImageFolder
from fedq_common.data.labels import noted
from fedq_common.data.masks import MaskedImages
from fedq_common.data.parquet import Parquet
from fedq_common.data.source import Source
from fedq_common.data.table import Table
from fedq_common.data.text import TextRows
from fedq_common.data.tokenizers import Tokenizer
from fedq_common.errors import InvalidInput, one_line
from fedq_protos.data import PREDICT, Layout, ReadOptions
from fedq_protos.sources import ImagesAndMasks

Place = Path | str | ImagesAndMasks


def files_of(path: Place, split: str) -> list[Path]:
    """Every file that `path` stands for, in a stable order."""
    with _opened(path, split, ReadOptions()) as source:
        return source.files()


def is_table(path: Place, split: str) -> bool:
    with _opened(path, split, ReadOptions()) as source:
        return isinstance(source, Delimited | Parquet)


def inspect(path: Place, split: str, reading: ReadOptions) -> Layout:
    """The source's own features and classes. With no rows, its classes are an empty list."""
    with _opened(path, split, reading) as source:
        return source.inspect(reading)


def read(
    path: Place,
    split: str,
    reading: ReadOptions,
    layout: Layout,
    scratch: Path,
    tokenizer: Tokenizer | None = None,
) -> Table:
    """The source in the agreed layout. What cannot be mapped in place is spilled to `scratch`."""
    with _opened(path, split, reading, tokenizer) as source:
        table = (source.read_inputs if split == PREDICT else source.read)(reading, layout, scratch)
    if reading.shape is not None:
        table = _reshaped(table, reading.shape)
    return table._replace(divide_by=reading.divide_by or table.divide_by)


@contextmanager
def _opened(
    path: Place, split: str, reading: ReadOptions, tokenizer: Tokenizer | None = None
) -> Iterator[Source]:
    try:
        source = _source_at(path, split, tokenizer)
        for key in (*source.foreign_keys, *(() if isinstance(source, TextRows) else ("text",))):
            if getattr(reading, key) is not None:
                raise InvalidInput(f"{path}: `{key}` does not apply to {source.kind}")
        yield source
    except UnicodeError:
        raise InvalidInput(
            f'{path} holds text that is not UTF-8; save it as UTF-8 (in Excel, "CSV UTF-8")'
        ) from None
    except (
        EOFError,
        gzip.BadGzipFile,
        NotImplementedError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        cause = "it is cut short, damaged, or not compressed as its name says"
        raise noted(InvalidInput(f"cannot read {path}: {cause}"), one_line(error)) from None
    except OSError as error:
        cause = error.strerror or type(error).__name__
        raise noted(InvalidInput(f"cannot read {path}: {cause}"), one_line(error)) from None
    except ValueError as error:
        raise InvalidInput(f"cannot read {path}: {error}") from error


def _source_at(place: Place, split: str, tokenizer: Tokenizer | None) -> Source:
    if isinstance(place, ImagesAndMasks):
        return MaskedImages(place)
    if (path := Path(place)).is_dir():
        holds_idx = any(file.is_file() for file in path.glob("*images[-.]idx[0-9]*"))
        return Idx(path, split) if holds_idx else ImageFolder(path, split)
    if not path.is_file():
        raise InvalidInput(f"{path} does not exist")
    name = path.name.lower()
    if name.endswith(".npz"):
        return Npz(path)
    if name.endswith(".safetensors"):
        return Safetensors(path)
    if name.removesuffix(".gz").endswith((".csv", ".tsv")):
        return Delimited(path)
    if name.endswith((".parquet", ".pq")):
        return Parquet(path)
    if name.endswith((".jsonl", ".ndjson")):
        return TextRows(path, tokenizer)
    if IMAGES_NAME.search(path.name):
        return Idx(path, split)
    raise InvalidInput(
        f"{path} is in no format that fedq reads: .npz, .safetensors, .csv, .tsv, .parquet, "
        ".jsonl, IDX images named like train-images-idx3-ubyte.gz, or a folder of images"
    )


def _reshaped(table: Table, shape: list[int]) -> Table:
    name, *more = input_columns(table.columns)
    if more:
        raise InvalidInput(f"{table.source} has several inputs, so `shape` does not apply to it")
    x = table.columns[name]
    if table.rows and math.prod(x.shape[1:]) != math.prod(shape):
        raise InvalidInput(f"{table.source}: examples of shape {x.shape[1:]} cannot become {shape}")
    return table._replace(columns=table.columns | {name: x.reshape(table.rows, *shape)})
