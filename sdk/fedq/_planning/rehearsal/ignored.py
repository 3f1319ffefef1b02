"""What the user has set on a model, and training would pass over or undo."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from fedq._models.borrowing import borrowed, keeping_random_state
from fedq._models.trials import run
from fedq._planning.rehearsal.model_copy import listed
from fedq_common.data.columns import Call
from fedq_common.snapshots import Snapshot
from fedq_common.training.lightning import CALLED, defines
from fedq_common.training.losses import Objective
from fedq_protos.job import Job
from fedq_protos.model_spec import LIGHTNING
from fedq_protos.optimizers import Sgd

_LIGHTNING_HOOKS = ("training_step", "configure_optimizers")
_HOOK_NAMES = (
    *("on_", "configure_", "setup", "prepare_data", "backward", "optimizer_", "lr_scheduler_step"),
    *("transfer_batch_to_device", "test_step", "train_dataloader", "val_dataloader"),
)


def ignored_settings(
    model: nn.Module, example: Call, objective: Objective, job: Job
) -> Iterator[str]:
    yield from _left_to_own_code(model, job)
    if names := _switched_to_training(model, example):
        yield (
            f"the model has layers in eval mode ({listed(map(repr, names))}), but workers call "
            "train() on all of it, so their statistics will move or their dropout will act; to "
            "keep them in eval mode, override the model's train() to call eval() on them"
        )
    hooks = [name for name in _LIGHTNING_HOOKS if defines(model, name)]
    if hooks and not (job.train.step or job.train.fit):
        yield (
            f"the model's {' and '.join(hooks)} will not be used: fedq calls forward, with the "
            'loss and the optimizer that the job names; to use them, set train.step = "lightning"'
        )
    known = set(model.parameters())
    held = Snapshot({"": model, "loss": objective.rule}, without_values=None).tensors
    strays = [
        each.name
        for each in held
        if isinstance(each.live, nn.Parameter) and each.requires_grad and each.live not in known
    ]
    if strays:
        yield (
            f"{listed(strays)} will not be trained or saved, since it is not among the model's "
            "parameters; make it a part of the model, in an nn.ModuleList if there are several"
        )


def _left_to_own_code(model: nn.Module, job: Job) -> Iterator[str]:
    train = job.train
    settings = train.optimizer.model_dump(exclude_defaults=True, exclude={"lr"})
    if train.fit and (settings or train.optimizer.name != "sgd"):
        yield f"{train.fit} has its own optimizers, so of train.optimizer it is told only the lr"
    if (train.step or train.fit) and train.loss.options:
        yield "your own code computes the training loss, so train.loss and its options only score"
    if train.step != LIGHTNING:
        return
    if train.optimizer != Sgd():
        yield "the module's configure_optimizers is used, and not train.optimizer"
    hooks = (
        name for name in dir(type(model)) if name.startswith(_HOOK_NAMES) and name not in CALLED
    )
    if unused := [name for name in hooks if defines(model, name)]:
        yield f'step = "lightning" does not call the module\'s {listed(unused)}'


def _switched_to_training(model: nn.Module, example: Call) -> list[str]:
    # transformers hands out every pretrained model in eval mode, so there it is nobody's choice.
    pretrained = {
        layer
        for part in model.modules()
        if type(part).__module__.startswith("transformers.")
        for layer in part.modules()
    }
    chosen = {}
    for name, layer in model.named_modules():
        has_statistics = isinstance(layer, _NormBase) and layer.track_running_stats
        is_frozen = any(not each.requires_grad for each in layer.parameters(recurse=False))
        stands_out = model.training and layer not in pretrained
        acts = has_statistics or (isinstance(layer, _DropoutNd) and layer.p > 0)
        if not layer.training and ((acts and stands_out) or (has_statistics and is_frozen)):
            chosen[name] = layer
    if not chosen:
        return []
    with keeping_random_state(), borrowed(model), torch.no_grad():
        model.train()
        with suppress(Exception):  # Its forward may call eval() on them.
            run(model, example)
        return [name for name, layer in chosen.items() if layer.training]
