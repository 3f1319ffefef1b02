"""From export's nodes to a program's."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from fedq._models import recurrent
from fedq._models.round_trip import Unshippable
from fedq_common.forms.interpreter import TORCH_CONSTANTS, WORDS
from fedq_common.forms.program import Block, Node

_WORDS = {function: name for name, function in WORDS.items()} | {
    torch.sym_float: "float",
    torch.sym_int: "int",
    torch.sym_max: "max",
    torch.sym_min: "min",
    torch.sym_not: "not_",
    torch._sym_sqrt: "sqrt",  # type: ignore[attr-defined]
}


def encoded(value: Any, number_of: Callable[[Any], int]) -> Any:
    """A program's argument. Tensors and nodes become the numbers that `number_of` gives."""
    match value:
        case fx.Node() | torch.Tensor() | torch.SymInt() | torch.SymFloat():
            return {"value": number_of(value)}
        case float() | complex() if isinstance(value, complex) or not math.isfinite(value):
            return {"number": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [encoded(item, number_of) for item in value]
        case tuple():
            return {"tuple": [encoded(item, number_of) for item in value]}
        case Mapping():
            return {"dict": [encoded(list(pair), number_of) for pair in value.items()]}
        case torch.device():
            return {"device": None}
        case torch.dtype() | torch.layout() | torch.memory_format() if (
            str(value) in TORCH_CONSTANTS
        ):
            return {"torch": str(value)}
    kind = value if isinstance(value, torch.dtype | torch.layout) else type(value).__name__
    raise Unshippable(
        f"a graph cannot hold an object of the type {kind}; "
        "use dense tensors, tuples, lists and dicts"
    )


def translated(module: fx.GraphModule, counters: Mapping[fx.Node, fx.Node]) -> Block:
    """`counters` leads from each BatchNorm's running mean to its count of batches."""
    inputs = module.graph.find_nodes(op="placeholder")
    numbers = {node: number for number, node in enumerate(inputs)}

    def encode(value: Any) -> Any:
        return encoded(value, numbers.__getitem__)

    nodes = []
    for node in module.graph.nodes:
        # That assertion is about the device on which the model was captured.
        if node.op != "call_function" or str(node.target) == "aten._assert_tensor_metadata.default":
            continue
        op, args = _call(node)
        kwargs = dict(node.kwargs)
        if op == "aten.batch_norm.default" and args[3] in counters:
            kwargs["counter"] = counters[args[3]]
        bodies = [arg for arg in args if isinstance(arg, fx.Node) and arg.op == "get_attr"]
        nodes.append(
            Node(
                op=op,
                args=[encode(arg) for arg in args if arg not in bodies],
                kwargs={name: encode(arg) for name, arg in kwargs.items()},
                blocks=[translated(getattr(module, str(body.target)), {}) for body in bodies],
            )
        )
        numbers[node] = len(numbers)
    return Block(inputs=len(inputs), nodes=nodes, output=encode(module.graph.output_node().args[0]))


def _call(node: fx.Node) -> tuple[str, list[Any]]:
    target, args = node.target, list(node.args)
    if target is recurrent.STAND_IN:
        return recurrent.real_call(*node.args)  # type: ignore[arg-type]
    if target in _WORDS:
        return _WORDS[target], args
    match name := str(target):
        case "aten.view.default":
            # Export drops a `contiguous()` that did nothing here, but may on another device.
            return "aten.reshape.default", args
        case "cond":
            return "cond", args
        case "wrap_with_set_grad_enabled":
            return "grad_mode", args
        case "wrap_with_autocast" if args[0] == "cpu":
            _, dtype, enabled, _, *rest = args
            return "autocast", [dtype, enabled, *rest]
    if isinstance(target, torch._ops.OpOverload) and target.namespace == "aten":
        return name, args
    raise Unshippable(f"a graph cannot hold {name}, which is not an ATen operator")
