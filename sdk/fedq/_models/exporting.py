"""One run of torch.export, arranged so that ordinary models keep their freedom."""

import io
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fedq._models.recurrent import StandingIn
from fedq._models.round_trip import Unshippable, described
from fedq._models.translating import encoded
from fedq._models.trials import Stretch, tensors_of, with_tensors
from fedq_common.data.columns import Call


class Traced(NamedTuple):
    # From `state`, then the call's tensors, to a flat tuple.
    module: fx.GraphModule
    state: list[Tensor]
    # The model's output, then the new values of the buffers in `assigned`, as places in that tuple.
    layout: Any
    assigned: list[str]


def export(model: nn.Module, example: Call, stretches: list[Stretch]) -> Traced:
    inputs = tuple(tensors_of(example))
    free = tuple({0: torch.export.Dim.AUTO} for _ in inputs)
    for stretch in stretches:
        for index in stretch.inputs:
            free[index][stretch.axis] = torch.export.Dim.AUTO
    flat = _Flat(model, example)
    own = dict(flat.named_parameters(remove_duplicate=False))
    buffers = dict(flat.named_buffers(remove_duplicate=False))
    try:
        with _silence(), _symbolic_len(model):
            exported = torch.export.export(flat, inputs, dynamic_shapes=(free,), strict=False)
    except Unshippable:
        raise
    except Exception as error:
        cause = f"torch.export fails on it: {described(error)}"
        if "DataDependent" not in type(error).__name__:
            raise Unshippable(cause) from error
        cause = "its Python depends on a tensor's values; use torch.where or torch.cond"
        raise Unshippable(cause).with_traceback(error.__traceback__) from None
    tensors: dict[Any, Any] = {**exported.constants, **buffers, **own}
    state = [tensors[spec.target] for spec in exported.graph_signature.input_specs[: -len(inputs)]]
    return Traced(exported.graph_module, state, *flat.recall())


class _Flat(nn.Module):
    """Takes and gives only tensors, and notes what they were to the model."""

    def __init__(self, model: nn.Module, example: Call) -> None:
        super().__init__()
        self.model = model
        # Out of sight, since export inspects attributes and undoes changes to them.
        notes: list[tuple[Any, list[str]]] = []
        self.note, self.recall = notes.append, notes.pop
        self.call_with = partial(with_tensors, example)

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        args, kwargs = self.call_with(list(tensors))
        before = dict(self.model.named_buffers(remove_duplicate=False))
        with StandingIn():
            output = self.model(*args, **kwargs)
        # Export would drop `self.mean = ...` without a word.
        after = self.model.named_buffers(remove_duplicate=False)
        assigned = {name: new for name, new in after if new is not before.get(name, new)}
        flat: list[Tensor] = []

        def number_of(tensor: Tensor) -> int:
            flat.append(tensor)
            return len(flat) - 1

        self.note((encoded([output, *assigned.values()], number_of), list(assigned)))
        return flat


@contextmanager
def _symbolic_len(model: nn.Module) -> Iterator[None]:
    """Python makes an int of `len(x)`, which would fix the batch size. So the files that define
    the model's layers get another `len` for a while.
    """

    def length(value: Any) -> int:
        return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)

    with ExitStack() as undo:
        for module in model.modules():
            names = getattr(module.forward, "__globals__", None)
            if names and "len" not in names and not names.get("__name__", "").startswith("torch."):
                names["len"] = length
                undo.callback(names.pop, "len")
        yield


@contextmanager
def _silence() -> Iterator[None]:
    """When export fails, it prints the whole graph so far and logs pages of advice."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
