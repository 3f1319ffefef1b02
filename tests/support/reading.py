"""Reading a source from start to finish, as a run does."""

import pytest

from fedq_common.data import readers
from fedq_common.data.layout import agree
from fedq_common.errors import InvalidInput
from fedq_protos.data import ReadOptions


def read_together(paths, split="train", **keys):
    reading = ReadOptions(**keys)
    layout = agree({str(path): readers.inspect(path, split, reading) for path in paths}, reading)
    return layout, [readers.read(path, split, reading, layout, path.parent) for path in paths]


def read(path, **keys):
    return read_together([path], **keys)[1][0]


def values(table):
    return {name: column.tolist() for name, column in table.take(slice(None)).items()}


def refusal(path, **keys):
    with pytest.raises(InvalidInput) as caught:
        read(path, **keys)
    return caught.value
