"""A job's train.precision and train.channels_last, applied as plain PyTorch would apply them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fedq_common.models import converted
from fedq_protos.model_spec import Arithmetic


def autocasting(arithmetic: Arithmetic, device: torch.device) -> AbstractContextManager[Any]:
    """For the forward pass and the loss. Its cache ends with it, so a graph may capture it."""
    if arithmetic.precision == "bf16":
        return torch.autocast(device.type, torch.bfloat16)
    return nullcontext()


def lay_out_model(arithmetic: Arithmetic, model: nn.Module) -> nn.Module:
    if arithmetic.channels_last:
        converted(model, memory_format=torch.channels_last)
    return model


def lay_out_input(arithmetic: Arithmetic, tensor: Tensor) -> Tensor:
    if arithmetic.channels_last and tensor.ndim == 4:
        return tensor.to(memory_format=torch.channels_last)
    return tensor
