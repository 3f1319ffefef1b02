"""A LightningModule's own steps, hooks and optimizer, run without a Trainer."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from fedq_common.data.columns import TARGET, call_for
from fedq_common.errors import InvalidInput
from fedq_common.tensors import Tensors
from fedq_common.training.figures import numbers_in
from fedq_common.training.losses import Predictions, scores_in
from fedq_common.training.own_steps import OwnStep
from fedq_protos.model_spec import CallStyle, OwnCode

# All that fedq calls.
CALLED = frozenset(
    [
        *("training_step", "validation_step", "configure_optimizers"),
        *("on_train_epoch_start", "on_train_epoch_end"),
        *("on_validation_epoch_start", "on_validation_epoch_end"),
    ]
)
_SPLIT_WORDS = ("training", "train", "validation", "valid", "val")
_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric", "torch")
_USE_FIT = "write that loop as train.fit"


def defines(model: nn.Module, method: str) -> bool:
    """Whether the user has written it, and not only inherited Lightning's."""
    owner = next((each for each in type(model).__mro__ if method in vars(each)), None)
    return owner is not None and owner.__module__.partition(".")[0] not in _PACKAGES


class Progress:
    """Stands in for the Trainer, with the little that can be true of one client's round."""

    def __init__(self) -> None:
        self.current_epoch = self.global_step = self.batch_index = 0
        self.epochs_in_all = self.steps_in_all = 1
        self.length_was_asked = False
        self.global_rank = self.local_rank = 0
        self.world_size, self.is_global_zero, self.sanity_checking = 1, True, False
        self.logger, self.loggers, self.progress_bar_callback = None, list[object](), None

    @property
    def max_epochs(self) -> int:
        self.length_was_asked = True
        return self.epochs_in_all

    @property
    def estimated_stepping_batches(self) -> int:
        self.length_was_asked = True
        return self.steps_in_all

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InvalidInput(f'step = "lightning" runs with no Trainer, so it has no trainer.{name}')


class _Stepped(NamedTuple):
    returned: Any
    logged: Tensors
    scores: Any


class LightningStep(OwnStep):
    """`stage` is "train" or "validation". What the module logs is recorded."""

    def __init__(
        self, stage: str, own: OwnCode, entry: str | int | None, *, predicts: bool = False
    ) -> None:
        """With `predicts`, it also calls forward, for the job's metrics."""
        self._method = "training_step" if stage == "train" else "validation_step"
        super().__init__(lambda: None, f"the module's {self._method}", own)
        self.rule, self.entry, self.has_loss = None, entry, stage == "train"
        self._stage, self._predicts, self.progress = stage, predicts, Progress()
        self._metrics: dict[str, Any] = {}
        self._logged: dict[object, object] = {}

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        own, stand_ins = vars(model), {"log": self._log, "_trainer": self.progress}
        stand_ins["log_dict"] = lambda logged, *_, **__: [
            *map(self._log, logged.keys(), logged.values())
        ]
        before = {key: own[key] for key in stand_ins if key in own}
        own.update(stand_ins)
        try:
            yield
        finally:
            for key in stand_ins:
                del own[key]
            own.update(before)

    def _log(
        self, name: str, value: object, *_: object, reduce_fx: object = "mean", **__: object
    ) -> None:
        if reduce_fx not in ("mean", torch.mean):
            raise InvalidInput(f"fedq records the mean of {name!r}, and takes no other reduce_fx")
        # A TorchMetrics object counts for the whole pass, as in Lightning.
        (self._metrics if hasattr(value, "compute") else self._logged)[_without_split(name)] = value

    def _call(self, model: nn.Module, method: str, *arguments: object) -> tuple[Any, Tensors]:
        with self.attached(model):
            returned = getattr(model, method)(*arguments)
        logged, self._logged = self._logged, {}
        return returned, numbers_in(logged, f"the module's {method}")

    def begin_pass(self, model: nn.Module) -> None:
        self._metrics, self.progress.batch_index = {}, 0
        self._call(model, f"on_{self._stage}_epoch_start")

    def end_pass(self, model: nn.Module) -> Tensors:
        _, logged = self._call(model, f"on_{self._stage}_epoch_end")
        computed = {name: metric.compute() for name, metric in self._metrics.items()}
        return logged | numbers_in(computed, self.name)

    def output(self, model: nn.Module, batch: Tensors, style: CallStyle) -> _Stepped:
        arguments = [self.batch_from(batch), self.progress.batch_index]
        taken = len(inspect.signature(getattr(model, self._method)).parameters)
        returned, logged = self._call(model, self._method, *arguments[:taken])
        self.progress.batch_index += self._stage != "train"
        args, kwargs = call_for(batch, style)
        return _Stepped(returned, logged, model(*args, **kwargs) if self._predicts else None)

    def loss(self, output: _Stepped, batch: Tensors) -> Tensor:
        return super().loss(output.returned, batch)

    def numbers(self, output: _Stepped) -> Tensors:
        if self.has_loss:
            return {key: value for key, value in output.logged.items() if key != "loss"}
        loss = (
            output.returned.get("loss") if isinstance(output.returned, Mapping) else output.returned
        )
        is_loss = isinstance(loss, Tensor) and loss.numel() == 1
        return numbers_in({"loss": loss} if is_loss else {}, self.name) | output.logged

    def predictions(self, output: _Stepped, batch: Tensors) -> Predictions:
        if TARGET not in batch:
            raise InvalidInput("evaluate.metrics needs items with one label; give [evaluate] step")
        return Predictions(scores_in(output.scores, self.entry), batch[TARGET])


def _without_split(name: str) -> str:
    """The history puts the split before each name itself."""
    for word in _SPLIT_WORDS:
        for bare in (name.removeprefix(f"{word}{mark}") for mark in "_/"):
            if bare not in (name, ""):
                return bare
    return name


class Configured(NamedTuple):
    optimizer: torch.optim.Optimizer
    scheduler: LRScheduler | None
    is_by_step: bool
    frequency: int


def configured(model: Any, step: LightningStep) -> Configured:
    """From any of the forms in which configure_optimizers may return one optimizer."""
    if not getattr(model, "automatic_optimization", True):
        raise InvalidInput(f'step = "lightning" does the backward pass itself; {_USE_FIT}')
    with step.attached(model):
        given = model.configure_optimizers()
    optimizers, schedulers = given, []
    if isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], tuple | list):
        optimizers, schedulers = given
    optimizers, schedulers = (
        list(x) if isinstance(x, tuple | list) else [x] for x in (optimizers, schedulers)
    )
    if len(optimizers) == 1 and isinstance(table := optimizers[0], Mapping):
        optimizers, schedulers = [table["optimizer"]], [*filter(None, [table.get("lr_scheduler")])]
    if (
        len(optimizers) != 1
        or len(schedulers) > 1
        or not isinstance(optimizers[0], torch.optim.Optimizer)
    ):
        raise InvalidInput(
            f"configure_optimizers must give one optimizer, and at most one scheduler; {_USE_FIT}"
        )
    table = next((s if isinstance(s, Mapping) else {"scheduler": s} for s in schedulers), {})
    if isinstance(scheduler := table.get("scheduler"), ReduceLROnPlateau):
        raise InvalidInput(
            "ReduceLROnPlateau needs scores that no client has; use another scheduler"
        )
    return Configured(
        optimizers[0], scheduler, table.get("interval") == "step", table.get("frequency", 1)
    )
