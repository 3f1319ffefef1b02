"""Exporting a model twice, in train mode and in eval mode, into one program."""

import inspect
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import keystr, tree_flatten_with_path

from fedq._models.borrowing import rewinding
from fedq._models.constraints import constraints_of
from fedq._models.exporting import Traced, export
from fedq._models.round_trip import Unshippable
from fedq._models.translating import encoded, translated
from fedq._models.trials import Stretch, tensors_of, with_tensors
from fedq_common.data.columns import Call
from fedq_common.forms.graph_form import ShapeTest
from fedq_common.forms.program import Entry, Graph, Input, Program
from fedq_common.models import parts_of
from fedq_common.tensors import DTYPES, Tensors, dtype_name

_BATCH_SIZES = (*range(2, 130), 255, 256, 1000, 1024, 4096)


def capture(model: nn.Module, example: Call, stretches: list[Stretch]) -> tuple[Program, Tensors]:
    """The program, and the constants that it needs."""
    # Separate tensors, since export would take one that is given twice for a single input.
    example = with_tensors(example, [tensor.clone() for tensor in tensors_of(example)])
    positional = _positional_names(model, len(example.args))
    arguments = dict(zip(positional, example.args, strict=False)) | example.kwargs
    inputs = {
        f"{name}{keystr(path)}": leaf
        for name, argument in arguments.items()
        for path, leaf in tree_flatten_with_path(argument)[0]
        if isinstance(leaf, Tensor)
    }
    numbers = {tensor: number for number, tensor in enumerate(inputs.values())}
    inventory = _Inventory(model)
    graphs = []
    for training in (True, False):
        with rewinding(model):
            traced = export(model.train(training), example, stretches)
            graphs.append(_graph(traced, inputs, inventory))
    program = Program(
        version=1,
        tensors=inventory.entries,
        positional=positional,
        arguments={name: encoded(each, numbers.__getitem__) for name, each in arguments.items()},
        inputs=[Input(name=n, dtype=dtype_name(t.dtype), ndim=t.ndim) for n, t in inputs.items()],
        train=graphs[0],
        eval=graphs[1],
    )
    return program, inventory.constants


class _Inventory:
    """A name and an entry for each tensor of the model."""

    def __init__(self, model: nn.Module) -> None:
        self.entries: dict[str, Entry | str] = {}
        self.constants: Tensors = {}
        self._names: dict[Tensor, str] = {}
        parts = parts_of(model)
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name in parts.aliases:
                self.entries[name] = parts.aliases[name]
            elif name in parts.buffers:
                self._add(name, tensor, "buffer")
            else:
                self._add(name, tensor, "frozen" if name in parts.frozen else "trained")
        for name, buffer in model.named_buffers():
            if buffer not in self._names:
                self._add(name, buffer, "unsaved")

    def name_of(self, tensor: Tensor) -> str:
        if tensor not in self._names:
            self._add(f"_fedq_constant_{len(self.constants)}", tensor, "unsaved")
        return self._names[tensor]

    def _add(self, name: str, tensor: Tensor, role: Any) -> None:
        if tensor.dtype not in DTYPES.values() or tensor.layout != torch.strided:
            raise Unshippable(f"a graph cannot hold {name}, which is not an ordinary dense tensor")
        self._names[tensor] = name
        self.entries[name] = Entry(role=role, dtype=dtype_name(tensor.dtype), shape=[*tensor.shape])
        if role == "unsaved":
            self.constants[name] = tensor.detach().clone()


def _graph(traced: Traced, inputs: Tensors, inventory: _Inventory) -> Graph:
    placeholders = traced.module.graph.find_nodes(op="placeholder")
    state = [inventory.name_of(tensor) for tensor in traced.state]
    body = translated(traced.module, _counters(dict(zip(state, placeholders, strict=False))))
    output: Any = body.output
    fakes = [node.meta["val"] for node in placeholders[len(state) :]]
    graph = Graph(
        state=state,
        body=body.model_copy(update={"output": _filled(traced.layout, output["tuple"])}),
        assigned=traced.assigned,
        constraints=constraints_of(dict(zip(inputs, fakes, strict=True))),
    )
    test = ShapeTest(graph)
    for rows in _BATCH_SIZES:
        if broken := test.broken_by([(rows, *tensor.shape[1:]) for tensor in inputs.values()]):
            raise Unshippable(f"its Python depends on the batch size: a graph needs {broken}")
    return graph


def _counters(nodes: dict[str, fx.Node]) -> dict[fx.Node, fx.Node]:
    return {
        node: nodes[counter]
        for name, node in nodes.items()
        if (counter := name.removesuffix("running_mean") + "num_batches_tracked") in nodes
    }


def _filled(layout: Any, outputs: list[Any]) -> Any:
    match layout:
        case {"value": number}:
            return outputs[number]
        case dict():
            return {kind: _filled(items, outputs) for kind, items in layout.items()}
        case list():
            return [_filled(item, outputs) for item in layout]
    return layout


def _positional_names(model: nn.Module, given: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return names + [f"args[{index}]" for index in range(given - len(names))]
