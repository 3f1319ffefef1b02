"""A graph's blob: a safetensors file of constants, one of which is the program as JSON.

An argument is a JSON scalar or list, or a table with one key: `value` (the number of an input or
an earlier node of its block), `tuple`, `dict` (pairs), `torch` (a dtype, layout or memory
format), `number` (such as "-inf" or "1j") or `device` (wherever the model runs).
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, JsonValue, NonNegativeInt, ValidationError
from safetensors import SafetensorError
from safetensors.torch import save

from fedq_common.errors import InvalidInput
from fedq_common.tensors import Tensors, load_tensors

MAX_BLOB_BYTES = 2**30
MAX_PROGRAM_BYTES = 2**24
MAX_ELEMENTS = 2**34

_PROGRAM = "program"


class BadProgram(InvalidInput):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the model's graph cannot be loaded: {cause:.300}")


class _Data(BaseModel):
    # A field that this version does not know could change the mathematics.
    model_config = ConfigDict(frozen=True, extra="forbid")


class Node(_Data):
    # An ATen overload, such as "aten.add.Tensor", or a word of the interpreter, which has no dot.
    op: str
    args: list[JsonValue] = Field(default_factory=list)
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    blocks: list["Block"] = Field(default_factory=list)


class Block(_Data):
    inputs: Annotated[int, Field(ge=0, le=2**20)]
    nodes: list[Node]
    output: JsonValue

    def operators(self) -> Iterator[str]:
        """Without their overloads, as policies name them."""
        for node in self.nodes:
            if "." in node.op:
                yield node.op.rpartition(".")[0]
            for block in node.blocks:
                yield from block.operators()


class Constraints(_Data):
    """The shapes for which a graph is right."""

    # From every size of every input, in order, to a truth value for each of `meanings`.
    test: Block
    meanings: list[str]


class Graph(_Data):
    # The body's inputs are these tensors of the model, then those of the call.
    state: list[str]
    # It gives the model's output, then a new tensor for each buffer that `assigned` names.
    body: Block
    assigned: list[str]
    constraints: Constraints


class Entry(_Data):
    """A tensor of the model. Only an unsaved one has its value in the blob, under its name."""

    role: Literal["trained", "frozen", "buffer", "unsaved"]
    dtype: str
    shape: list[NonNegativeInt]


class Input(_Data):
    name: str
    dtype: str
    ndim: NonNegativeInt


class Program(_Data):
    version: Literal[1]
    # In the state dict's order. A string is the name of an earlier tensor that this one is tied to.
    tensors: dict[str, Entry | str]
    # The names of the arguments that may be given by position.
    positional: list[str]
    # By argument: its tensors as `value`s, which number `inputs`, amid whatever else it holds.
    arguments: dict[str, JsonValue]
    inputs: Annotated[list[Input], Field(min_length=1)]
    train: Graph
    eval: Graph

    def operators(self) -> list[str]:
        blocks = [b for g in (self.train, self.eval) for b in (g.body, g.constraints.test)]
        return sorted({name for block in blocks for name in block.operators()})


def program_bytes(program: Program, constants: Tensors) -> bytes:
    text = bytearray(program.model_dump_json(exclude_defaults=True).encode())
    tensors = {f"constant/{name}": value.detach().contiguous() for name, value in constants.items()}
    copies = {name: tensor.clone() for name, tensor in tensors.items()}  # They may share memory.
    return save(copies | {_PROGRAM: torch.frombuffer(text, dtype=torch.uint8)})


def read_program(path: Path) -> tuple[Program, Tensors]:
    _limit(path.stat().st_size, MAX_BLOB_BYTES, "bytes with its constants")
    try:
        tensors = load_tensors(path)
    except SafetensorError as error:
        raise BadProgram(f"it is damaged ({error})") from error
    if (text := tensors.pop(_PROGRAM, None)) is None or text.dtype != torch.uint8:
        raise BadProgram("it holds no program")
    _limit(text.numel(), MAX_PROGRAM_BYTES, "bytes")
    try:
        program = Program.model_validate_json(text.numpy().tobytes())
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or _PROGRAM
        raise BadProgram(f"it is damaged, or a newer fedq's ({place}: {first['msg']})") from error
    entries = [entry for entry in program.tensors.values() if isinstance(entry, Entry)]
    _limit(sum(math.prod(entry.shape) for entry in entries), MAX_ELEMENTS, "weights")
    return program, {name.removeprefix("constant/"): value for name, value in tensors.items()}


def _limit(amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise BadProgram(f"it has {amount:,} {unit}, over the limit of {limit:,}")
