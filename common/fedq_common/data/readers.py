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
from fedq_common.data.decoding import NAME_THE_ENCODING
from fedq_common.data.delimited import Delimited
from fedq_common.data.excel import Excel
from fedq_common.data.idx import IMAGES_NAME, Idx
from fedq_common.data.images import ImageFolder
from fedq_common.data.labels import noted
from fedq_common.data.masks import MaskedImages
from fedq_common.data.parquet import Parquet
from fedq_common.data.records import Records
from fedq_common.data.source import Source
from fedq_common.data.table import Table
from fedq_common.data.tabular import Tabular
from fedq_common.data.text import TextRows
from fedq_common.data.tokenizers import Tokenizer
from fedq_common.errors import InvalidInput, one_line
from fedq_protos.data import PREDICT, Layout, ReadOptions
from fedq_protos.sources import ImagesAndMasks

Place = Path | str | ImagesAndMasks

_TABLE_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".csv.gz", ".tsv.gz"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
}


def files_of(path: Place, split: str) -> list[Path]:
    """Every file that `path` stands for, in a stable order."""
    if Path(path).is_file() and not IMAGES_NAME.search(Path(path).name):
        return [Path(path)]
    with _opened(path, split, ReadOptions()) as source:
        return source.files()


def format_of(path: Place) -> str | None:
    """That of a table, by its name."""
    name = Path(path).name.lower()
    return next((its for suffix, its in _TABLE_FORMATS.items() if name.endswith(suffix)), None)


def is_table(path: Place, split: str, reading: ReadOptions) -> bool:
    with _opened(path, split, reading) as source:
        return isinstance(source, Tabular)


@contextmanager
def table_at(path: Place, split: str, reading: ReadOptions) -> Iterator[Tabular]:
    with _opened(path, split, reading) as source:
        assert isinstance(source, Tabular)
        yield source


def ids_in(path: Place, split: str, reading: ReadOptions, layout: Layout) -> Iterator[str] | None:
    """Of every row. None unless it is a table with the column that `reading` names as `id`."""
    with _opened(path, split, reading) as source:
        return source.ids(reading, layout) if isinstance(source, Tabular) else None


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
        source = _source_at(path, split, reading, tokenizer)
        for key in _foreign_keys(source, reading):
            raise InvalidInput(f"{path}: `{key}` does not apply to {source.kind}")
        yield source
    except UnicodeError:
        encoding = reading.encoding or "UTF-8"
        raise InvalidInput(
            f"{path} holds text that is not {encoding}; {NAME_THE_ENCODING}"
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


def _foreign_keys(source: Source, reading: ReadOptions) -> list[str]:
    keys = [*source.foreign_keys, *["text"] * (not isinstance(source, TextRows))]
    keys += [] if isinstance(source, Tabular | TextRows) else ["format", "encoding"]
    used = [key for key in keys if getattr(reading, key) is not None]
    return used + ([] if isinstance(source, Tabular) else reading.table_keys)


def _source_at(
    place: Place, split: str, reading: ReadOptions, tokenizer: Tokenizer | None
) -> Source:
    if isinstance(place, ImagesAndMasks):
        return MaskedImages(place)
    if (path := Path(place)).is_dir():
        holds_idx = any(file.is_file() for file in path.glob("*images[-.]idx[0-9]*"))
        return Idx(path, split) if holds_idx else ImageFolder(path, split)
    if not path.is_file():
        raise InvalidInput(f"{path} does not exist")
    match reading.format or format_of(path):
        case "csv" | "tsv":
            return Delimited(path, split != PREDICT)
        case "parquet":
            return Parquet(path, split != PREDICT)
        case "xlsx":
            return Excel(path, split != PREDICT)
        case "jsonl" if reading.text:
            return TextRows(path, tokenizer)
        case "jsonl":
            return Records(path, split != PREDICT, reading.encoding)
    name = path.name.lower()
    if name.endswith(".npz"):
        return Npz(path)
    if name.endswith(".safetensors"):
        return Safetensors(path)
    if IMAGES_NAME.search(path.name):
        return Idx(path, split)
    raise InvalidInput(
        f"{path} is in no format that fedq reads: .npz, .safetensors, .csv, .tsv, .parquet, "
        ".jsonl, .xlsx, IDX images named like train-images-idx3-ubyte.gz, or a folder of images; "
        'if it is a table under another name, say so, as in format = "csv"'
    )


def _reshaped(table: Table, shape: list[int]) -> Table:
    name, *more = input_columns(table.columns)
    if more:
        raise InvalidInput(f"{table.source} has several inputs, so `shape` does not apply to it")
    x = table.columns[name]
    if table.rows and math.prod(x.shape[1:]) != math.prod(shape):
        raise InvalidInput(f"{table.source}: examples of shape {x.shape[1:]} cannot become {shape}")
    return table._replace(columns=table.columns | {name: x.reshape(table.rows, *shape)})
