"""The model that a job names, and the weights that it starts from."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from fedq import serde
from fedq_common import code
from fedq_common.errors import InvalidInput, users_code
from fedq_common.layer_names import freeze
from fedq_common.models import build_model, parts_of
from fedq_common.tensors import Spec, Tensors, load_tensors, mismatches
from fedq_protos.forms import RecipeForm
from fedq_protos.job import Job

_TORCH_SUFFIXES = (".pt", ".pth", ".bin")


def model_of(job: Job) -> tuple[nn.Module, RecipeForm | None]:
    model, factory = _as_built(job)
    freeze(model, job.model.freeze)
    return model, factory and factory.model_copy(update={"freeze": job.model.freeze})


def _as_built(job: Job) -> tuple[nn.Module, RecipeForm | None]:
    if job.model.factory:
        factory = RecipeForm(factory=code.identify(job.model.factory), args=job.model.args)
        with users_code(f"{job.model.factory} failed"):
            return build_model(factory.factory, factory.args, job.seed), factory
    assert job.model.file
    try:
        # It is the job's own, like a factory. What workers will load is for their sites to say.
        loaded = serde.to_torch(job.model.file, object, trusted=True)
    except serde.TorchDeserializationException as error:
        raise InvalidInput(f"model.file: cannot load {job.model.file}: {error}") from error
    if not isinstance(loaded, nn.Module):
        raise InvalidInput(
            f"model.file: {job.model.file} holds a {type(loaded).__name__}, not a module; "
            "weights alone go in model.weights, beside a factory"
        )
    return loaded, None


def load_weights(model: nn.Module, path: Path) -> None:
    parts = parts_of(model)
    # A tied tensor may have been saved under any of its names.
    given = {parts.aliases.get(name, name): value for name, value in read_weights(path).items()}
    wanted = parts.parameters | parts.buffers | parts.frozen
    expected = {name: Spec.of(value) for name, value in wanted.items()}
    found = {name: Spec(wanted.get(name, t).dtype, tuple(t.shape)) for name, t in given.items()}
    if problems := list(mismatches(expected, found).values()):
        raise InvalidInput(f"{path} does not fit the model: {'; '.join(problems[:5])}")
    with torch.no_grad():
        for name, value in wanted.items():
            value.copy_(given[name])


def read_weights(path: Path) -> Tensors:
    try:
        if path.suffix not in _TORCH_SUFFIXES:
            return load_tensors(path)
        saved = serde.to_torch(path, object)
    except SafetensorError as error:
        raise InvalidInput(f"{path} is not a safetensors file ({error})") from error
    except serde.TorchDeserializationException as error:
        raise InvalidInput(f"{path} is not a saved state dict ({error})") from error
    if not (isinstance(saved, Mapping) and all(isinstance(v, Tensor) for v in saved.values())):
        raise InvalidInput(f"{path} is not a saved state dict: it holds more than named tensors")
    return dict(saved)
