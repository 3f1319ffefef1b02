"""Trying train.precision and train.channels_last on a model, before any worker does."""

import warnings
from itertools import chain

import torch
from torch import nn

from fedq._models.borrowing import borrowed, keeping_random_state
from fedq._models.observing import Observation, first_difference, observe
from fedq._models.round_trip import RoundTrip, Unshippable, described
from fedq._models.trials import Trial, tensors_of, with_tensors
from fedq_common.data.columns import Call
from fedq_common.errors import InvalidInput
from fedq_common.training.precision import autocasting, lay_out_input, lay_out_model
from fedq_protos.forms import Form
from fedq_protos.model_spec import Arithmetic
from fedq_protos.names import Blob


def check_arithmetic(model: nn.Module, example: Call, arithmetic: Arithmetic) -> None:
    """Refuse an option that would do nothing, or that the model cannot take on any device."""
    if arithmetic.precision == "bf16":
        if any(isinstance(each, torch.jit.ScriptModule) for each in model.modules()):
            raise InvalidInput(
                'train.precision = "bf16" needs autocast, which TorchScript does not reliably '
                "follow; give the module itself"
            )
        if not any(each.dtype == torch.float32 for each in model.parameters()):
            raise InvalidInput('train.precision = "bf16" is for a model with float32 weights')
    if not arithmetic.channels_last:
        return
    if not any(each.ndim == 4 for each in chain(model.parameters(), tensors_of(example))):
        raise InvalidInput(
            "train.channels_last would do nothing: no weight or input has four axes, "
            "as those of Conv2d do"
        )
    with borrowed(model) as model:
        try:
            if tensors_of(example):
                _observe(model, example, Arithmetic(channels_last=True))
        except Exception as error:
            raise InvalidInput(
                f"the model fails with train.channels_last: {described(error)}"
            ) from error


def check_graph(
    trip: RoundTrip, form: Form, contents: dict[Blob, bytes], arithmetic: Arithmetic
) -> None:
    """A graph is traced without these options, and may have kept a dtype or a layout."""
    if not (keys := " and ".join(arithmetic.keys_in_use())):
        return
    with borrowed(trip.model) as model:
        try:
            expected = _observe(model, trip.example, arithmetic)
        except Exception as error:
            reason = f"with {keys}, the model fails on the CPU, where a graph is checked"
            raise Unshippable(f"{reason}: {described(error)}") from error
    try:
        found = _observe(trip.shipped(form, contents), trip.example, arithmetic)
    except Exception as error:
        raise Unshippable(f"it fails with {keys}: {described(error)}") from error
    for difference in filter(None, map(first_difference, expected, found)):
        raise Unshippable(f"with {keys}, {difference}")


def _observe(model: nn.Module, example: Call, arithmetic: Arithmetic) -> list[Observation]:
    inputs = [lay_out_input(arithmetic, each.detach().cpu()) for each in tensors_of(example)]
    trial = Trial("on the example batch", with_tensors(example, inputs), (True, False))
    with (
        keeping_random_state(),
        torch.enable_grad(),
        warnings.catch_warnings(action="ignore"),
        autocasting(arithmetic, torch.device("cpu")),
    ):
        return observe(lay_out_model(arithmetic, model), trial)
