"""A module that has the original's tensors, and interprets its graph in place of its code."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedq_common.errors import InvalidInput, one_line
from fedq_common.forms.interpreter import Routine
from fedq_common.forms.program import BadProgram, Entry, Graph, Program, read_program
from fedq_common.tensors import Spec, Tensors, dtype_name, dtype_named
from fedq_protos.forms import GraphForm

_CPU = torch.device("cpu")
_MAX_REMEMBERED_SHAPES = 1024


class WrongInput(InvalidInput):
    """The graph was captured for other arguments."""


class WrongShape(WrongInput):
    pass


def load_graph(form: GraphForm, path: Path) -> nn.Module:
    program, constants = read_program(path)
    if undeclared := sorted(set(program.operators()) - set(form.operators)):
        raise BadProgram(f"it uses operators that it does not declare: {', '.join(undeclared)}")
    try:
        return GraphModel(program, constants)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise BadProgram(f"it is damaged ({one_line(error)})") from error


class ShapeTest:
    def __init__(self, graph: Graph) -> None:
        self._routine = Routine(graph.constraints.test)
        self._meanings = graph.constraints.meanings

    def broken_by(self, shapes: Sequence[Sequence[int]]) -> str | None:
        # Export assumes two rows or more. That one row works too is checked before shipping.
        sizes = [
            2 if (axis, size) == (0, 1) else size
            for shape in shapes
            for axis, size in enumerate(shape)
        ]
        verdicts = zip(self._meanings, self._routine(_CPU, sizes), strict=True)
        return next((meaning for meaning, holds in verdicts if not holds), None)


class GraphModel(nn.Module):
    def __init__(self, program: Program, constants: Tensors) -> None:
        super().__init__()
        places: dict[str, tuple[nn.Module, str]] = {}
        for name, entry in program.tensors.items():
            *path, key = name.split(".")
            holder = _descend(self, path)
            if isinstance(entry, str):
                tensor, is_saved = getattr(*places[entry]), True
            else:
                tensor, is_saved = _tensor(entry, constants.get(name)), entry.role != "unsaved"
            if isinstance(tensor, nn.Parameter):
                holder.register_parameter(key, tensor)
            else:
                holder.register_buffer(key, tensor, persistent=is_saved)
            places[name] = holder, key
        # One attribute with an odd name, since the others are the original's.
        self._fedq_modes = {
            training: _Mode(program, graph, places)
            for training, graph in ((True, program.train), (False, program.eval))
        }

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._fedq_modes[self.training].run(args, kwargs)


class _Mode:
    def __init__(
        self, program: Program, graph: Graph, places: Mapping[str, tuple[nn.Module, str]]
    ) -> None:
        self._positional, self._arguments = program.positional, program.arguments
        self._inputs = program.inputs
        self._places = [places[name] for name in graph.state]
        self._assigned = [places[name] for name in graph.assigned]
        self._body = Routine(graph.body)
        self._shape_test = ShapeTest(graph)
        self._passed: set[tuple[Spec, ...]] = set()
        if self._body.inputs != len(self._places) + len(self._inputs):
            raise ValueError("its inputs do not add up")

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(zip(self._positional, args, strict=False)) | kwargs
        if len(given) != len(args) + len(kwargs) or given.keys() != self._arguments.keys():
            raise WrongInput(
                f"the model's graph takes the arguments {list(self._arguments)}, "
                f"not {len(args)} by position and {list(kwargs)} by name"
            )
        inputs: list[Any] = [None] * len(self._inputs)
        for name, pattern in self._arguments.items():
            if not _match(pattern, given[name], inputs):
                raise WrongInput(f"the argument {name!r} is not laid out as in the example batch")
        self._check(tuple(map(Spec.of, inputs)))
        # Looked up at each call, since `.to()` and `functional_call` replace them.
        state = [getattr(holder, key) for holder, key in self._places]
        output, *buffers = self._body(inputs[0].device, state + inputs)
        for (holder, key), buffer in zip(self._assigned, buffers, strict=True):
            holder._buffers[key] = buffer
        return output

    def _check(self, specs: tuple[Spec, ...]) -> None:
        if specs in self._passed:
            return
        for expected, spec in zip(self._inputs, specs, strict=True):
            if (dtype_name(spec.dtype), len(spec.shape)) != (expected.dtype, expected.ndim):
                raise WrongInput(
                    f"the model's graph takes {expected.name} as {expected.dtype} with "
                    f"{expected.ndim} axes, not {dtype_name(spec.dtype)} of shape {spec.shape}"
                )
        if broken := self._shape_test.broken_by([spec.shape for spec in specs]):
            shapes = (
                f"{e.name} has shape {s.shape}" for e, s in zip(self._inputs, specs, strict=True)
            )
            raise WrongShape(f"the model's graph holds only if {broken}, but {', '.join(shapes)}")
        if len(self._passed) < _MAX_REMEMBERED_SHAPES:
            self._passed.add(specs)


def _match(pattern: Any, given: Any, inputs: list[Any]) -> bool:
    """Whether `given` is laid out as `pattern`. Its tensors are put into `inputs`."""
    match pattern:
        case {"value": number}:
            inputs[number] = given
            return isinstance(given, Tensor)
        case {"dict": pairs}:
            has_keys = isinstance(given, Mapping) and given.keys() == dict(pairs).keys()
            return has_keys and all(_match(item, given[key], inputs) for key, item in pairs)
        case {"tuple": items} | list(items):
            fits = isinstance(given, tuple | list) and len(given) == len(items)
            return fits and all(_match(*each, inputs) for each in zip(items, given, strict=True))
    return type(given) is type(pattern) and bool(given == pattern)


def _descend(module: nn.Module, path: list[str]) -> nn.Module:
    for name in path:
        if name not in module._modules:
            module.add_module(name, nn.Module())
        module = module.get_submodule(name)
    return module


def _tensor(entry: Entry, constant: Tensor | None) -> Tensor:
    dtype = dtype_named(entry.dtype)
    if entry.role == "unsaved":
        if constant is None or Spec.of(constant) != (dtype, tuple(entry.shape)):
            raise ValueError("a constant is missing, or is not as declared")
        return constant
    tensor = torch.empty(entry.shape, dtype=dtype)
    return tensor if entry.role == "buffer" else nn.Parameter(tensor, entry.role == "trained")
