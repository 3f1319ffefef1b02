"""A trained model in another library's format, which loads there with no fedq."""

import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from fedq._api.trained import RunOrFolder, TrainedModel, Which, trained_model
from fedq._models.trials import stretches_of, tensors_of
from fedq._planning.data import made_up_sample
from fedq_common.data.columns import call_for, input_columns
from fedq_common.data.table import open_table
from fedq_common.errors import InvalidInput, TimedOut, users_code
from fedq_common.forms.graph_form import GraphModel
from fedq_common.training.losses import scores_in
from fedq_protos.model_spec import InputSpec
from fedq_protos.settings import unknown
from fedq_protos.shards import Uploaded
from fedq_protos.surveys import Column


def export_model(
    run: RunOrFolder, format: str, out: Path, which: Which, *, overwrite: bool
) -> list[Path]:
    """Nothing appears in `out` until all of it has been written."""
    if format not in _WRITERS:
        raise InvalidInput(unknown("format", format, _WRITERS))
    try:
        with trained_model(run, which) as trained, tempfile.TemporaryDirectory() as drafts:
            if trained.plan.blueprint.is_flower:
                raise InvalidInput(
                    "a Flower client's model is only its arrays, in model.safetensors"
                )
            _WRITERS[format](trained, Path(drafts))
            files = {out / path.name: path for path in sorted(Path(drafts).iterdir())}
            for taken in (path for path in files if path.exists() and not overwrite):
                raise InvalidInput(f"{taken} exists; choose another folder, or ask to overwrite")
            out.mkdir(parents=True, exist_ok=True)
            for path, draft in files.items():
                shutil.copyfile(draft, path)
    except TimedOut:  # As a TimeoutError, it is an OSError too.
        raise
    except OSError as error:
        raise InvalidInput(f"cannot write under {out}: {error.strerror}") from error
    return list(files)


def _write_adapter(trained: TrainedModel, folder: Path) -> None:
    model: Any = trained.module()
    if not hasattr(model, "peft_config"):
        raise InvalidInput(f"the format peft is for a model with adapters, not a {_kind(model)}")
    import peft

    # Left to itself, it would ask the hub whether the vocabulary has grown.
    kept = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    addresses, state = {each.data_ptr() for each in kept.values()}, model.state_dict()
    for name in (k for k in trained.plan.parameters if state[k].data_ptr() not in addresses):
        raise InvalidInput(f"{name} was trained but is no part of the adapter; use the format hf")
    if trained.plan.job.model.weights and trained.plan.job.model.pretrained:
        for name, first in trained.from_its_base().state_dict().items():
            if state[name].data_ptr() not in addresses and not first.equal(state[name]):
                raise InvalidInput(
                    f"model.weights has replaced the base's {name}; use the format hf"
                )
    base = trained.plan.origin.base_model
    model.active_peft_config.base_model_name_or_path = base
    model.get_base_model().name_or_path = base
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # A model card with nothing filled in.


def _write_transformers(trained: TrainedModel, folder: Path) -> None:
    model = _merged(trained.module())
    if not hasattr(model, "save_pretrained"):
        raise InvalidInput(f"the format hf is for a transformers model, not a {_kind(model)}")
    for settings in (model.config, getattr(model, "generation_config", None)):
        if getattr(settings, "use_cache", None) is False:  # Only training does without.
            settings.use_cache = True  # type: ignore[union-attr]
    model.save_pretrained(folder)
    if tokenizer := trained.tokenizer:
        loaded, padding = tokenizer.loaded, getattr(model.config, "pad_token_id", None)
        if not loaded.pad_token and padding is not None:
            loaded.pad_token = loaded.convert_ids_to_tokens(padding)
        loaded.save_pretrained(folder)


def _merged(model: Any) -> Any:
    """With any adapters added to its weights."""
    if not hasattr(model, "peft_config"):
        return model
    uses = Counter(each for _, each in model.named_parameters(remove_duplicate=False))
    for layer in (each.base_layer for each in model.modules() if hasattr(each, "base_layer")):
        if uses[layer.weight] > 1:  # Or merging would change the layer that it is tied to as well.
            layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
            model.config.tie_word_embeddings = False
    return model.merge_and_unload()


def _kind(model: nn.Module) -> str:
    return (
        "model that was stored as a graph"
        if isinstance(model, GraphModel)
        else type(model).__name__
    )


class _ByPosition(nn.Module):
    """ONNX has only tensors, in order."""

    def __init__(self, model: nn.Module, casting: InputSpec, entry: str | int | None) -> None:
        super().__init__()
        self.model, self._casting, self._entry = model, casting, entry

    def forward(self, *inputs: Tensor) -> Tensor:
        columns = dict(zip(input_columns(self._casting.inputs), inputs, strict=True))
        args, kwargs = call_for(columns, self._casting.call)
        return scores_in(self.model(*args, **kwargs), self._entry)


def _write_onnx(trained: TrainedModel, folder: Path) -> None:
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise InvalidInput("the format onnx needs two more packages: pip install 'fedq[onnx]'")
    blueprint, shapes = trained.plan.blueprint, _input_shapes(trained)
    names = input_columns(blueprint.casting.inputs)
    columns = {k: Column(dtype=blueprint.casting.inputs[k], shape=shapes[k]) for k in names}
    example = call_for(made_up_sample("", columns).columns, "positional")
    module = _merged(trained.module())
    if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
        raise InvalidInput(
            "an encoder and a decoder need more than one ONNX file; use the format hf"
        )
    model = _ByPosition(module, blueprint.casting, blueprint.output).eval()
    axes: list[dict[int, Any]] = [{0: Dim.DYNAMIC} for _ in names]
    for stretch in stretches_of(model, example):
        for place in stretch.inputs:
            axes[place][stretch.axis] = Dim.AUTO
    with (
        users_code("torch cannot export the model to ONNX"),
        warnings.catch_warnings(action="ignore"),
    ):
        program = torch.onnx.export(
            model,
            tuple(tensors_of(example)),
            dynamic_shapes=(tuple(axes),),
            input_names=[name[2:] if name[2:].isidentifier() else name for name in names],
            output_names=["output"],
            dynamo=True,
            verbose=False,
        )
    assert program
    program.save(folder / "model.onnx")


def _input_shapes(trained: TrainedModel) -> dict[str, list[int]]:
    if shapes := trained.plan.origin.input_shapes:
        return shapes
    for shard in trained.plan.clients.values():  # Earlier releases did not note them.
        if isinstance(shard.source, Uploaded):
            columns = open_table(trained.path_of(shard.source.blob)).columns
            return {name: list(column.shape[1:]) for name, column in columns.items()}
    raise InvalidInput(
        "this run is from a release that did not note the shapes of its inputs; "
        "call torch.onnx.export on fedq.load(RUN) with an example"
    )


_WRITERS: dict[str, Callable[[TrainedModel, Path], None]] = {
    "peft": _write_adapter,
    "hf": _write_transformers,
    "onnx": _write_onnx,
}
