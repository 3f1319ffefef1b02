"""Keeping a recurrent layer's length free during export.

To learn the shape of its output, export unrolls the layer over the example's steps, which fixes
their number. So it is shown an operator that only knows shapes, and the real one is written.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedq._models.round_trip import Unshippable

_LAYERS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


@torch.library.custom_op("fedq::recurrent", mutates_args=())
def _stand_in(
    kind: str,
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    raise RuntimeError("this operator is only traced")


@_stand_in.register_fake
def _shapes(kind: str, x: Tensor, states: list[Tensor], *settings: Any) -> list[Tensor]:
    *_, bidirectional, batch_first = settings
    steps_first = x.transpose(0, 1) if batch_first else x
    output = x.new_empty(*steps_first.shape[:2], states[0].shape[2] * (1 + bidirectional))
    last_states = [state.new_empty(state.shape) for state in states]
    return [output.transpose(0, 1) if batch_first else output, *last_states]


STAND_IN = torch.ops.fedq.recurrent.default


class StandingIn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch._pack_padded_sequence:
            raise Unshippable("a graph cannot hold a packed sequence; run the layer on padded ones")
        if func in _LAYERS and not kwargs:
            x, states, *rest = args
            states = list(states) if func is torch.lstm else [states]
            return tuple(STAND_IN(func.__name__, x, states, *rest))
        return func(*args, **(kwargs or {}))


def real_call(kind: str, x: Any, states: Any, *rest: Any) -> tuple[str, list[Any]]:
    """The operator and arguments that the stand-in stood for."""
    return f"aten.{kind}.input", [x, states if kind == "lstm" else states[0], *rest]
