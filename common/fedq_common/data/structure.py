"""How an item nests its columns, so that the user's own code gets batches in the items' form.

A structure is JSON: a list for a tuple, a dict for a dict, and a column's name for a tensor.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image
from pydantic import JsonValue
from torch import Tensor
from torch.utils._pytree import tree_map

from fedq_common.data.columns import FURTHER, INPUT, TARGET, WEIGHT, input_columns
from fedq_common.tensors import Tensors

Structure = JsonValue

_LABEL_KEYS = ("labels", "label")
# Parts of one shape share a column. Each is then named by that, its place and its kind of number.
_PART = "\t"


def flattened(item: Any, *, is_batch: bool = False) -> tuple[dict[str, Any], Structure]:
    """The item's values by column. In a batch, the parts of a tuple never share one."""
    values: dict[str, Any] = {}

    def leaf(value: Any, column: str) -> Structure:
        values[column] = value
        return column

    def nested(value: Any, column: str) -> Structure:
        if isinstance(value, Mapping):
            return {str(key): nested(each, f"{column}.{key}") for key, each in value.items()}
        if not (_holds_arrays(value) or (isinstance(value, tuple) and column == TARGET)):
            return leaf(value, column)
        if is_batch or not _can_share_a_column(value):
            return [nested(each, f"{column}.{place}") for place, each in enumerate(value)]
        leaf(value, column)
        return [_PART.join([column, str(place), _kind(each)]) for place, each in enumerate(value)]

    def inputs(x: Any) -> Structure:
        if not _holds_arrays(x):  # A list of plain numbers, such as token ids, is one input.
            return nested(x, INPUT)
        return [nested(each, f"{INPUT}.{i}" if len(x) > 1 else INPUT) for i, each in enumerate(x)]

    if isinstance(item, Mapping):
        label = next((key for key in _LABEL_KEYS if key in item), None)
        columns = {key: TARGET if key == label else f"{INPUT}.{key}" for key in item}
        return values, {str(key): nested(item[key], column) for key, column in columns.items()}
    if not isinstance(item, tuple | list) or not item:
        return values, leaf(item, INPUT)
    others = [
        TARGET,
        *([WEIGHT] if len(item) == 3 else (f"{FURTHER}.{i}" for i in range(2, len(item)))),
    ]
    return values, [inputs(item[0]), *map(nested, item[1:], others)]


def _holds_arrays(value: Any) -> bool:
    kinds = Tensor | np.ndarray | Image.Image
    return isinstance(value, tuple | list) and any(isinstance(each, kinds) for each in value)


def _can_share_a_column(parts: Iterable[Any]) -> bool:
    if any(isinstance(each, Mapping | Image.Image) or _holds_arrays(each) for each in parts):
        return False
    return len({tuple(np.shape(each)) for each in parts}) == 1


def _kind(value: Any) -> str:
    is_float = (
        value.is_floating_point()
        if isinstance(value, Tensor)
        else np.asarray(value).dtype.kind == "f"
    )
    return "float" if is_float else "whole"


def usual_structure(columns: Iterable[str]) -> Structure:
    """That of a file's examples: (x, y), or (x, y, w), or only x."""
    names = list(columns)
    inputs = input_columns(names)
    x: Structure = {name[2:]: name for name in inputs}
    if all(name[2:].isdigit() for name in inputs):
        x = [*inputs]
    x = INPUT if inputs == [INPUT] else x
    others = [name for name in (TARGET, WEIGHT) if name in names]
    return [x, *others] if others else x


def rebuilt(structure: Structure, columns: Tensors, *, is_batch: bool = True) -> Any:
    """As a DataLoader gives a batch: tuples become lists."""

    def tensor(name: str) -> Tensor:
        if name in columns:
            return columns[name]
        column, place, kind = name.rsplit(_PART, 2)
        part = columns[column].select(int(is_batch), int(place))
        is_widened = kind == "whole" and part.is_floating_point() and part.equal(part.round())
        return part.long() if is_widened else part

    return tree_map(tensor, structure)
