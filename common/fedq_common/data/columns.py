"""Examples as named columns, each with a row for every example, and as a model's arguments.

`x` is a model's only input. Several are `x.0`, `x.1` by position, or `x.NAME` by name.
Several targets are named likewise, and an item's further parts are `z.2`, `z.3`.
"""

from collections.abc import Iterable, Mapping, Sized
from typing import Any, NamedTuple

from torch import Tensor

from fedq_protos.model_spec import CallStyle

INPUT = "x"
TARGET = "y"
WEIGHT = "w"
FURTHER = "z"
TOKENS, TOKEN_MASK = "x.input_ids", "x.attention_mask"
IGNORED_LABEL = -100


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def input_columns(columns: Iterable[str]) -> list[str]:
    """In the order of the model's arguments."""
    inputs = [name for name in columns if name.partition(".")[0] == INPUT]
    return sorted(inputs, key=lambda name: (len(name) if name[2:].isdigit() else 0, name))


def rows_in(batch: Mapping[str, Sized]) -> int:
    return len(next(iter(batch.values())))


def call_for(batch: Mapping[str, Tensor], style: CallStyle) -> Call:
    inputs = {name[2:]: batch[name] for name in input_columns(batch)}
    if style == "positional":
        return Call(tuple(inputs.values()), {})
    return Call((), inputs) if style == "keywords" else Call((inputs,), {})
