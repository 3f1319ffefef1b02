"""A user's module on its way to the service, and its weights on their way back."""

from functools import partial
from pathlib import Path

import torch
from torch import nn

from fedq._api.data import SCRATCH
from fedq._api.service_client import ServiceClient, made
from fedq._api.transfer import files_in, transferring
from fedq._models.borrowing import borrowed, keeping_random_state
from fedq._models.pickling import hollow_pickle, hollow_script
from fedq_common.errors import InvalidInput, NotAllowed, NotFound, users_code
from fedq_common.files import scratch_folder
from fedq_common.forms.code_form import PYTHON
from fedq_common.forms.loading import load_model
from fedq_common.models import parts_of
from fedq_common.tensors import Spec, Tensors, load_tensors, mismatches
from fedq_coordinator.state.blobs import BlobFolder
from fedq_protos import service as calls
from fedq_protos.forms import CodeForm, GraphForm
from fedq_protos.reports import CHUNK_BYTES
from fedq_protos.service import ModelInfo, ModelPackage


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"expected a torch.nn.Module, not a {type(model).__name__}")


def pack(model: nn.Module, blobs: BlobFolder) -> ModelPackage:
    """With no example to trace it on, the module can only be kept as code. No worker gets that."""
    require_module(model)
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise InvalidInput("the model has lazy layers; run it once first, to give them shapes")
    parts = parts_of(model)
    with users_code("cannot store the model"), borrowed(model) as lent:
        is_script = isinstance(lent, torch.jit.ScriptModule)
        content = hollow_script(lent) if is_script else hollow_pickle(lent)
    form = CodeForm(
        format="torchscript" if is_script else "pickle",
        module=blobs.add(partial(Path.write_bytes, data=content)),
        python=None if is_script else PYTHON,
    )
    weights = [
        blobs.save(each) for each in (parts.parameters | parts.buffers, parts.frozen) if each
    ]
    return ModelPackage(form=form, weights=weights, aliases=parts.aliases)


def keep(
    service: ServiceClient,
    parcel: ModelPackage,
    blobs: BlobFolder,
    name: str,
    description: str,
    progress: bool,
    chunk_size: int = CHUNK_BYTES,
) -> ModelInfo:
    with transferring(service, f"Sending {name}" if progress else None) as moving:
        call = moving.made(calls.KeepModel, parcel=parcel, name=name, description=description)
        moving.upload(files_in(blobs.folder, parcel.blobs()), chunk_size)
        return service.call(call, ModelInfo)


def describe(service: ServiceClient, model: str) -> ModelInfo:
    return service.call(made(calls.Describe, kind="model", identifier=model), ModelInfo)


def rebuild(
    service: ServiceClient, info: ModelInfo, folder: Path, *, trusted: bool, progress: bool
) -> tuple[nn.Module, ModelPackage]:
    """A new module with the uploaded weights. The package's blobs are left in the folder."""
    with transferring(service, f"Fetching {info.name}" if progress else None) as moving:
        exported = moving.export("parcel", info.identifier)
        parcel = exported.parcel
        assert parcel
        if not (trusted or isinstance(parcel.form, GraphForm)):
            raise NotAllowed(
                f"building the model {info.name!r} would run code that {info.owner} chose; "
                "pass trusted=True to allow that, or use fetch_model_weights"
            )
        moving.download(exported.blobs, folder)
    with keeping_random_state(), users_code(f"cannot rebuild the model {info.name!r}"):
        module = load_model(parcel.form, lambda blob: folder / blob.sha256, 0)
    load_into(module, _uploaded_weights(parcel, folder))
    return module, parcel


def fetch_weights(
    service: ServiceClient,
    model: str | None,
    run: str | None,
    checkpoint: int | str | None,
    progress: bool,
) -> Tensors:
    """The run's, or else those of the model's newest checkpoint, or else its upload."""
    if isinstance(checkpoint, str) and checkpoint not in ("best", "last"):
        raise InvalidInput(f'a checkpoint is a round, "best" or "last", not {checkpoint!r:.80}')
    what, number = (
        "best" if checkpoint == "best" else "weights",
        None if isinstance(checkpoint, str) else checkpoint,
    )
    run = run or (describe(service, model).run if model else None)
    label = "Fetching the weights" if progress else None
    with scratch_folder(SCRATCH) as scratch, transferring(service, label) as moving:
        if run:
            blobs = moving.export(what, run, number).blobs
            moving.download(blobs, scratch)
            return load_tensors(scratch / next(iter(blobs)))
        if checkpoint not in (None, "last"):
            raise NotFound("the model has no checkpoints, as it has not been fitted")
        assert model
        parcel = moving.export("parcel", model).parcel
        assert parcel
        moving.download({blob.sha256: blob for blob in parcel.weights}, scratch)
        return _uploaded_weights(parcel, scratch)


def load_into(model: nn.Module, weights: Tensors) -> None:
    """Every parameter and buffer by its exact name, or else none."""
    require_module(model)
    own = model.state_dict(keep_vars=True)
    # A lazy layer takes any shape, and every tensor any dtype.
    shaped = {
        k: weights.get(k, torch.empty(0)) if nn.parameter.is_lazy(v) else v for k, v in own.items()
    }
    expected = {name: Spec.of(value) for name, value in shaped.items()}
    found = {name: Spec(shaped.get(name, t).dtype, tuple(t.shape)) for name, t in weights.items()}
    if problems := list(mismatches(expected, found).values()):
        raise InvalidInput(f"the stored weights do not fit the model: {'; '.join(problems[:5])}")
    with keeping_random_state():
        model.load_state_dict(weights)


def _uploaded_weights(parcel: ModelPackage, folder: Path) -> Tensors:
    weights: Tensors = {}
    for blob in parcel.weights:
        weights |= load_tensors(folder / blob.sha256)
    return weights | {alias: weights[first] for alias, first in parcel.aliases.items()}
