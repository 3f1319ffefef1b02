"""Checking, converting, joining and dividing stored tensors. Everything here blocks."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from fedq_common.data.arrays import numbers
from fedq_common.data.columns import FURTHER, INPUT, TARGET, WEIGHT, input_columns
from fedq_common.data.datasets import labels_in
from fedq_common.data.padding import is_shape_column
from fedq_common.data.partitions import partition
from fedq_common.data.table import Table, open_table, structure_in
from fedq_common.errors import InvalidInput
from fedq_common.tensors import DTYPES, Spec, TensorFile, dtype_name
from fedq_coordinator.state.blobs import BlobFolder
from fedq_protos.data import Layout
from fedq_protos.names import Blob
from fedq_protos.service import TENSOR, Federate
from fedq_protos.sources import Iid
from fedq_protos.surveys import Column, Profile

# A file, and the name of a tensor in it.
Place = tuple[Path, str]

_NOT_IN_TABLES = (torch.bfloat16, torch.complex64)


def tensor_spec(path: Path) -> Spec:
    if (specs := _specs(path)).keys() != {TENSOR}:
        raise InvalidInput("the upload does not hold exactly one tensor")
    return specs[TENSOR]


def profile_of(path: Path) -> Profile:
    specs = _specs(path)
    inputs = input_columns(specs)
    roles = {name.partition(".")[0] for name in specs if not is_shape_column(name)}
    if not inputs or roles - {INPUT, TARGET, WEIGHT, FURTHER}:
        raise InvalidInput("a dataset needs inputs, and may have labels and weights besides")
    rows = {name: spec.shape[0] if spec.shape else 0 for name, spec in specs.items()}
    if len(set(rows.values())) > 1:
        counts = ", ".join(f"{name} has {count}" for name, count in rows.items())
        raise InvalidInput(f"inputs and labels differ in their number of rows: {counts}")
    if not rows[inputs[0]]:
        raise InvalidInput("the dataset holds 0 examples")
    for name, spec in specs.items():
        if spec.dtype in _NOT_IN_TABLES:
            raise InvalidInput(f"a dataset cannot hold {dtype_name(spec.dtype)}, as {name} does")
    columns = {
        name: Column(dtype=dtype_name(spec.dtype), shape=list(spec.shape[1:]))
        for name, spec in specs.items()
    }
    try:
        structure = structure_in(path)
    except ValueError as error:
        raise InvalidInput("the upload's description of its items is garbled") from error
    sizes = {"train": [rows[inputs[0]]]}
    return Profile(rows=sizes, columns=columns, layout=Layout(), divide_by=1, structure=structure)


def convert(source: Place, dtype: str, into: BlobFolder) -> Blob:
    known = {dtype_name(each): each for each in DTYPES.values()}
    if dtype not in known:
        raise InvalidInput(f"cannot convert to {dtype}; the choices are: {', '.join(known)}")
    return into.save({TENSOR: _mapped(source).to(known[dtype])})


def join(inputs: list[Place], labels: Place, into: BlobFolder) -> Blob:
    names = [INPUT] if len(inputs) == 1 else [f"{INPUT}.{index}" for index in range(len(inputs))]
    columns = {}
    for name, place in zip([*names, TARGET], [*inputs, labels], strict=True):
        tensor = _mapped(place)
        array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        columns[name] = numbers(array, "labels" if name == TARGET else name, into.folder)
    if len(set(rows := [len(column) for column in columns.values()])) > 1:
        raise InvalidInput(f"the inputs have {rows[:-1]} rows, but the labels {rows[-1]}")
    return into.add(Table("the tensors", columns).write)


def divide(path: Path, how: Federate, into: BlobFolder) -> tuple[list[Blob], list[int]]:
    """Each client's shard, and its number of rows."""
    table = open_table(path)
    labels = np.arange(table.rows) if isinstance(how.partition, Iid) else labels_in(table.columns)
    parts = partition(labels, how.clients, how.partition, how.seed)
    return [into.add(partial(table.write, rows=rows)) for rows in parts], list(map(len, parts))


def _specs(path: Path) -> dict[str, Spec]:
    try:
        return TensorFile(path).specs
    except ValueError as error:
        raise InvalidInput(f"the upload cannot be read: {error}") from error


def _mapped(place: Place) -> Tensor:
    with safe_open(place[0], "pt") as file:
        tensor: Tensor = file.get_tensor(place[1])
    return tensor
