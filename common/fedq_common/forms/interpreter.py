"""Running a block of nodes. All is resolved beforehand, so a node costs little beyond its call."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedq_common.code import Unavailable
from fedq_common.forms.program import BadProgram, Block, Node
from fedq_common.tensors import DTYPES

Function = Callable[..., Any]

_OPERATORS = "add and_ eq floordiv ge getitem gt le lt mod mul ne neg not_ or_ pow sub truediv"
# Python's own arithmetic, which a model does on sizes.
WORDS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{each.__name__: each for each in (abs, float, int, max, min, round)},
    **{name: getattr(math, name) for name in ("ceil", "floor", "log2", "sqrt", "trunc")},
}
_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last)
TORCH_CONSTANTS = {
    str(each): each
    for each in (
        *DTYPES.values(),
        torch.complex128,
        torch.strided,
        torch.channels_last_3d,
        *_FORMATS,
    )
}
_DEVICE = 0


class Routine:
    """A block, ready to run. Every value has a slot: the device, the inputs, then the rest."""

    def __init__(self, block: Block) -> None:
        self.inputs = block.inputs
        self._slots: list[Any] = [None] * (1 + block.inputs)
        self._values = list(range(1, 1 + block.inputs))
        self._steps: list[tuple[Function, list[int], dict[str, int], int, list[int]]] = []
        for node in block.nodes:
            args = [self._slot_of(arg) for arg in node.args]
            kwargs = {name: self._slot_of(arg) for name, arg in node.kwargs.items()}
            device = [_DEVICE] if node.blocks else []
            self._values.append(self._step(_function(node), device + args, kwargs))
        self._output = self._slot_of(block.output)
        self._plan_releases()

    def __call__(self, device: torch.device, inputs: Sequence[Any]) -> Any:
        if len(inputs) != self.inputs:
            raise BadProgram(f"a block of {self.inputs} inputs is given {len(inputs)}")
        slots = self._slots.copy()
        slots[: 1 + self.inputs] = device, *inputs
        read = slots.__getitem__
        for function, args, kwargs, result, spent in self._steps:
            if kwargs:
                named = {name: slots[slot] for name, slot in kwargs.items()}
                slots[result] = function(*map(read, args), **named)
            else:
                slots[result] = function(*map(read, args))
            for slot in spent:
                slots[slot] = None
        return slots[self._output]

    def _slot_of(self, argument: Any) -> int:
        match argument:
            case {"value": int(number)} if 0 <= number < len(self._values):
                return self._values[number]
            case {"device": _}:
                return _DEVICE
            case {"torch": str(name)} if name in TORCH_CONSTANTS:
                return self._constant(TORCH_CONSTANTS[name])
            case {"number": str(text)}:
                return self._constant(complex(text) if "j" in text else float(text))
            case {"tuple": list(items)}:
                return self._gather(_tuple, items)
            case {"dict": list(pairs)}:
                return self._gather(_dict, pairs)
            case list(items) if any(isinstance(item, dict | list) for item in items):
                return self._gather(_list, items)
            case dict():
                raise BadProgram(f"it has the meaningless argument {argument}")
        return self._constant(argument)

    def _constant(self, value: Any) -> int:
        self._slots.append(value)
        return len(self._slots) - 1

    def _gather(self, function: Function, items: list[Any]) -> int:
        return self._step(function, [self._slot_of(item) for item in items], {})

    def _step(self, function: Function, args: list[int], kwargs: dict[str, int]) -> int:
        result = self._constant(None)
        self._steps.append((function, args, kwargs, result, []))
        return result

    def _plan_releases(self) -> None:
        """Drop each result after its last use, or every activation would live to the end."""
        unreleased = {result for *_, result, _ in self._steps} - {self._output}
        for _, args, kwargs, result, spent in reversed(self._steps):
            spent += unreleased.intersection([result, *args, *kwargs.values()])
            unreleased.difference_update(spent)


def _function(node: Node) -> Function:
    match node.op.split("."), [Routine(block) for block in node.blocks]:
        case ["aten", "batch_norm", "default"], []:
            return _batch_norm
        case ["aten", "sym_size", "int"], []:
            return Tensor.size  # vmap has no rule for the operator.
        case ["aten", name, overload], []:
            found = getattr(getattr(torch.ops.aten, name, None), overload, None)
            if not isinstance(found, torch._ops.OpOverload):
                raise Unavailable(f"torch {torch.__version__} has no operator {node.op:.100}")
            return found
        case [word], [] if word in WORDS:
            return WORDS[word]
        case ["cond"], [if_true, if_false]:
            return partial(_cond, if_true, if_false)
        case ["grad_mode"], [body]:
            return partial(_grad_mode, body)
        case ["autocast"], [body]:
            return partial(_autocast, body)
    raise BadProgram(f"it has the unknown operation {node.op!r}")


def _list(*items: Any) -> list[Any]:
    return list(items)


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _dict(*pairs: Any) -> dict[Any, Any]:
    return dict(pairs)


def _cond(if_true: Routine, if_false: Routine, device: torch.device, test: Any, inputs: Any) -> Any:
    return (if_true if test else if_false)(device, inputs)


def _grad_mode(body: Routine, device: torch.device, enabled: bool, *inputs: Any) -> Any:
    with torch.set_grad_enabled(enabled):
        return body(device, inputs)


def _autocast(body: Routine, device: torch.device, dtype: Any, enabled: bool, *inputs: Any) -> Any:
    with torch.autocast(device.type, dtype, enabled):
        return body(device, inputs)


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
    *,
    counter: Tensor | None = None,
) -> Tensor:
    """One value per channel has no variance, so such a batch is normalised as in eval mode."""
    if training and x.numel() == x.shape[1]:
        if mean is None:
            raise ValueError("BatchNorm without running statistics needs two values per channel")
        training = False
        if counter is not None:
            counter.sub_(1)  # An earlier node has counted this batch.
    # Export always records that cuDNN is off.
    cudnn_enabled = torch.backends.cudnn.enabled
    return torch.batch_norm(x, weight, bias, mean, variance, training, momentum, eps, cudnn_enabled)
