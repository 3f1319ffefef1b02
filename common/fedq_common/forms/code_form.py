"""Loading a pickled or TorchScript module, which runs whatever its author wrote."""

import pickle
import sys
import warnings
from pathlib import Path
from typing import IO

import torch
from torch import Tensor, nn

from fedq_common.code import Unavailable
from fedq_common.errors import InvalidInput, one_line
from fedq_protos.forms import CodeForm

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def load_code(form: CodeForm, path: Path) -> nn.Module:
    if form.python not in (None, PYTHON):
        raise Unavailable(f"the model was pickled by Python {form.python:.20}; this is {PYTHON}")
    try:
        with path.open("rb") as file:
            model = load_script(file) if form.format == "torchscript" else pickle.load(file)
    except ImportError as error:
        raise Unavailable(f"the model's code needs what this worker lacks: {error}") from error
    except Exception as error:
        raise InvalidInput(f"cannot load the model's code: {one_line(error)}") from error
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"the model's code holds a {type(model).__name__}, not a module")
    return model


def load_script(file: IO[bytes]) -> nn.Module:
    """With memory behind every element of tensors that were saved as views of one."""
    with warnings.catch_warnings(action="ignore"):  # Torch has deprecated TorchScript.
        model: nn.Module = torch.jit.load(file, map_location="cpu")
    for tensor in model.state_dict(keep_vars=True).values():
        tensor.data = tensor.data.contiguous()
    return model


def blank(shape: list[int], dtype: torch.dtype, requires_grad: bool | None) -> Tensor:
    """Stands for a parameter, or with None a buffer, whose value travels apart.

    Pickles name this function, so it must stay where it is.
    """
    tensor = torch.empty(shape, dtype=dtype)
    return tensor if requires_grad is None else nn.Parameter(tensor, requires_grad)
