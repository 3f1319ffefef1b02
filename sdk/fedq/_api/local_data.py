"""A user's examples as a file of columns, and back."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from fedq_common.data.arrays import numbers
from fedq_common.data.columns import INPUT, TARGET, WEIGHT, input_columns
from fedq_common.data.datasets import spill
from fedq_common.data.numbering import hashed, numbering_of
from fedq_common.data.table import Table
from fedq_common.errors import InvalidInput, users_code
from fedq_common.tensors import load_tensors

Inputs = Tensor | Sequence[Tensor] | Mapping[str, Tensor]
Examples = Dataset[Any] | Sequence[Any]


class TensorDataset(Dataset[tuple[Any, ...]]):
    """Items are (inputs, label), where the inputs are a list or dict like `columns`.

    With `weights`, an item's weight follows its label.
    """

    def __init__(
        self,
        columns: Sequence[Tensor] | Mapping[str, Tensor],
        labels: Tensor,
        weights: Tensor | None = None,
    ) -> None:
        self.columns, self.labels, self.weights = columns, labels, weights
        inputs = columns.values() if isinstance(columns, Mapping) else columns
        others = [*inputs, *([] if weights is None else [weights])]
        if isinstance(columns, Tensor) or any(len(each) != len(labels) for each in others):
            raise InvalidInput("columns must be a list of tensors, each with a row for every label")

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        inputs = (
            {name: column[row] for name, column in self.columns.items()}
            if isinstance(self.columns, Mapping)
            else [column[row] for column in self.columns]
        )
        return inputs, self.labels[row], *([] if self.weights is None else [self.weights[row]])


def table_of(dataset: Examples, scratch: Path, collate: str | None = None) -> Table:
    given: Any = dataset
    is_indexable = hasattr(given, "__len__") and hasattr(given, "__getitem__")
    is_plain = isinstance(given, str | Mapping | Tensor | np.ndarray)
    if is_plain or not (is_indexable or isinstance(given, IterableDataset)):
        raise InvalidInput(
            f"expected a torch Dataset of (inputs, label), not a {type(given).__name__}"
        )
    with users_code("cannot read the dataset"):
        # The service compares it with the other datasets of a run. It has no use for the names.
        numbering = hashed(numbering_of(given, "the dataset"))
        table = spill(given, "the dataset", scratch, collate)._replace(numbering=numbering)
    if not table.rows:
        raise InvalidInput("the dataset holds 0 examples")
    return table


def inputs_of(given: Inputs | Examples, scratch: Path, collate: str | None = None) -> Table:
    """Columns to predict on, each with a row for every example. A dataset's labels stay here."""
    if isinstance(given, Tensor):
        given = [given]
    if isinstance(given, Mapping):
        named = {f"{INPUT}.{name}": column for name, column in given.items()}
    elif isinstance(given, Sequence) and given and all(isinstance(c, Tensor) for c in given):
        named = {f"{INPUT}.{i}" if len(given) > 1 else INPUT: c for i, c in enumerate(given)}
    else:
        table = table_of(given, scratch, collate)
        if collate:  # It takes whole items.
            return table
        return Table(table.source, {n: table.columns[n] for n in input_columns(table.columns)})
    columns = {}
    for name, column in named.items():
        column = torch.as_tensor(column)
        plain = column.float() if column.dtype == torch.bfloat16 else column
        columns[name] = numbers(plain.numpy(force=True), name, scratch)
    if len(set(map(len, columns.values()))) != 1:
        raise InvalidInput("every input needs the same number of rows")
    return Table("the inputs", columns)


def read_dataset(path: Path) -> TensorDataset:
    stored = load_tensors(path)
    if stored.keys() - {*input_columns(stored), WEIGHT} != {TARGET}:
        raise InvalidInput("only a dataset of inputs and labels, all of one shape, can be fetched")
    inputs = {name[2:]: stored[name] for name in input_columns(stored)}
    by_position = all(name.isdigit() or not name for name in inputs)
    columns = list(inputs.values()) if by_position else inputs
    return TensorDataset(columns, stored[TARGET], stored.get(WEIGHT))
