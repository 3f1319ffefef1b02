"""A job, table by table. docs/job-file.md describes each key."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from fedq_protos.forms import FormName
from fedq_protos.names import POOL, SiteName, importable
from fedq_protos.privacy import PrivacySettings
from fedq_protos.settings import LISTED, Settings, as_table, named, unknown
from fedq_protos.sources import FilePath, Importable, Source
from fedq_protos.tasks import Arithmetic, Compression, Named, Precision
from fedq_protos.wire import added

LOSSES = ("cross_entropy", "nll", "bce", "l2", "next_token")


def _loss(name: str) -> str:
    if name not in LOSSES and ":" not in name:
        raise ValueError(unknown("loss", name, LOSSES))
    return name if name in LOSSES else importable(name)


BelowOne = Annotated[float, Field(ge=0, lt=1)]


class ModelSettings(Settings):
    factory: Importable | None = None
    args: dict[str, JsonValue] = Field(default_factory=dict)
    file: FilePath | None = None
    weights: FilePath | None = None
    form: FormName | None = None
    output: str | NonNegativeInt | None = None

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if bool(self.factory) == bool(self.file):
            raise ValueError("give `factory` or `file`, and not both")
        if self.args and self.file:
            raise ValueError("`args` needs `factory`")
        return self


class DataSettings(Source):
    sites: Annotated[list[SiteName], LISTED] = Field(default_factory=list)
    dataset: str | None = None

    @property
    def population(self) -> int:
        """0 while only a factory or the sites know it."""
        return self.clients or len(self.train)

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if sum(map(bool, (self.train, self.factory, self.dataset))) != 1:
            raise ValueError("give one of `train`, `factory`, or `sites` with `dataset`")
        if self.sites and not self.dataset:
            raise ValueError("`sites` needs `dataset`: a job names a site's data, never a path")
        if self.sites and (self.files or self.partition):
            raise ValueError("each site decides its own `test`, `validation` and `partition`")
        if POOL in self.sites or len(set(self.sites)) < len(self.sites):
            raise ValueError(f"`sites` must list each private site once, and not {POOL!r}")
        return self


class Sgd(Settings):
    name: Literal["sgd"] = "sgd"
    lr: NonNegativeFloat = 0.01
    momentum: NonNegativeFloat = 0.0
    dampening: NonNegativeFloat = 0.0
    weight_decay: NonNegativeFloat = 0.0
    nesterov: bool = False
    maximize: bool = False

    @model_validator(mode="after")
    def _nesterov_needs_momentum(self) -> Self:
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("`nesterov` needs a momentum above 0 and no dampening")
        return self


class _AdamFamily(Settings):
    lr: NonNegativeFloat = 0.001
    betas: list[BelowOne] = Field(default=[0.9, 0.999], min_length=2, max_length=2)
    eps: NonNegativeFloat = 1e-8
    amsgrad: bool = False
    maximize: bool = False


class Adam(_AdamFamily):
    name: Literal["adam"] = "adam"
    weight_decay: NonNegativeFloat = 0.0


class AdamW(_AdamFamily):
    name: Literal["adamw"] = "adamw"
    weight_decay: NonNegativeFloat = 0.01


class _Schedule(Settings):
    warmup: NonNegativeInt = 0

    def factor(self, round_number: int) -> float:
        """What the optimizer's learning rate is multiplied by in this round."""
        if round_number <= self.warmup:
            return round_number / (self.warmup + 1)
        return self._decay(round_number - 1 - self.warmup)

    def _decay(self, rounds_done: int) -> float:
        return 1.0


class Constant(_Schedule):
    name: Literal["constant"] = "constant"


class StepDecay(_Schedule):
    name: Literal["step"] = "step"
    gamma: Annotated[float, Field(gt=0, le=1)]
    every: PositiveInt = 1

    def _decay(self, rounds_done: int) -> float:
        return self.gamma ** (rounds_done // self.every)


class Cosine(_Schedule):
    name: Literal["cosine"] = "cosine"
    # Not the job's `rounds`: raising that must leave the rounds already trained as they were.
    rounds: PositiveInt
    floor: Annotated[float, Field(ge=0, le=1)] = 0.0

    def _decay(self, rounds_done: int) -> float:
        wave = (1 + math.cos(math.pi * min(rounds_done / self.rounds, 1))) / 2
        return self.floor + (1 - self.floor) * wave


Optimizer = Annotated[Sgd | Adam | AdamW, Field(discriminator="name"), named("sgd")]
Schedule = Annotated[Constant | StepDecay | Cosine, Field(discriminator="name"), named("constant")]


class TrainSettings(Settings):
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    batch_size: Annotated[list[PositiveInt], LISTED] = Field(default=[32])
    shuffle: bool = True
    loss: Annotated[str, AfterValidator(_loss)] = "cross_entropy"
    optimizer: Optimizer = Sgd()
    schedule: Schedule = Constant()
    keep_optimizer_state: bool | None = None
    threads: PositiveInt = 1
    precision: Precision = added("fp32")
    channels_last: bool = added(False)

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(precision=self.precision, channels_last=self.channels_last)

    @property
    def named_optimizer(self) -> Named:
        """Without the learning rate, which may change from round to round."""
        args = self.optimizer.model_dump(exclude={"name", "lr"})
        return Named(name=self.optimizer.name, args=args)

    @model_validator(mode="after")
    def _epochs_or_steps(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("give `epochs` or `steps`, not both")
        return self


def _name_and_args(given: Any) -> Any:
    """A strategy's parameters stand beside its name; only its class can check them."""
    given = as_table(given, "fed_avg_w")
    if not isinstance(given, dict) or given.keys() == {"name", "args"}:
        return given
    args = {key: value for key, value in given.items() if key != "name"}
    return {"name": given["name"], "args": args}


class CompressionSettings(Settings):
    top_k: Annotated[float, Field(gt=0, lt=1)] | None = None
    dtype: Literal["bf16", "int8"] | None = None
    error_feedback: bool | None = None

    def resolved(self) -> Compression:
        # Rounding loses little, and a residual is as large as the model.
        feedback = self.top_k is not None if self.error_feedback is None else self.error_feedback
        return Compression(top_k=self.top_k, dtype=self.dtype, error_feedback=feedback)

    @model_validator(mode="after")
    def _has_a_step(self) -> Self:
        if not (self.top_k or self.dtype):
            raise ValueError("give `top_k`, `dtype` or both")
        return self


class PersonalSettings(Settings):
    layers: Annotated[list[str], LISTED] = Field(default_factory=list)
    batch_norm: bool = False

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if not (self.layers or self.batch_norm):
            raise ValueError("give `layers`, `batch_norm = true` or both")
        return self


class RoundSettings(Settings):
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_clients: PositiveInt | None = None
    deadline: PositiveFloat | None = None
    clients_per_task: Annotated[int, Field(gt=0, le=1024)] | None = None
    stall_timeout: PositiveFloat = 600.0

    @model_validator(mode="after")
    def _groups_are_subtrees(self) -> Self:
        if self.clients_per_task and self.clients_per_task.bit_count() != 1:
            raise ValueError("`clients_per_task` must be a power of two: 1, 2, 4, 8 and so on")
        return self


class CheckpointSettings(Settings):
    every: PositiveInt | None = None
    keep: PositiveInt | None = None
    best: Literal["validation_loss", "validation_accuracy"] | None = None

    @model_validator(mode="after")
    def _keep_needs_every(self) -> Self:
        if self.keep and not self.every:
            raise ValueError("`keep` needs `every`, the number of rounds between checkpoints")
        return self


class EarlyStopping(Settings):
    patience: PositiveInt
    min_delta: NonNegativeFloat = 0.0


class Job(Settings):
    """What was asked for, checked as far as it can be without the model or the data."""

    rounds: PositiveInt
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    model: ModelSettings
    data: DataSettings
    train: TrainSettings = TrainSettings()
    strategy: Annotated[Named, BeforeValidator(_name_and_args)] = Named(name="fed_avg_w")
    compression: CompressionSettings | None = None
    personal: PersonalSettings | None = None
    round: RoundSettings = RoundSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()
    early_stopping: EarlyStopping | None = None
    privacy: PrivacySettings | None = None

    def lr(self, round_number: int) -> float:
        return self.train.optimizer.lr * self.train.schedule.factor(round_number)

    @property
    def resolved_compression(self) -> Compression | None:
        return self.compression.resolved() if self.compression else None

    @property
    def clients_per_round(self) -> int:
        return max(1, round(self.round.fraction * self.data.population))

    @property
    def keeps_optimizer_state(self) -> bool:
        chosen = self.train.keep_optimizer_state
        return self.data.population == 1 if chosen is None else chosen

    @property
    def protects(self) -> Literal["record", "client"] | None:
        return self.privacy.unit if self.privacy else None

    @property
    def best_metric(self) -> str:
        return self.checkpoints.best or "validation_loss"

    def for_clients(self, count: int) -> "Job":
        """The job once its population is known. Raises ValidationError if that does not suit it."""
        tables = self.model_dump()
        tables["data"]["clients"] = self.data.clients if self.data.population else count
        return Job.model_validate(tables)

    @model_validator(mode="after")
    def _arithmetic_suits_privacy(self) -> Self:
        by_record = self.privacy and (self.privacy.unit == "record" or self.privacy.noises_metrics)
        if by_record and (reason := self.train.arithmetic.privacy_objection()):
            raise ValueError(reason)
        return self

    @model_validator(mode="after")
    def _tables_agree(self) -> Self:
        sizes, population = len(self.train.batch_size), self.data.population
        if not population:
            return self
        if sizes not in (1, population):
            raise ValueError(f"train.batch_size lists {sizes} sizes for {population} clients")
        if (self.round.min_clients or 0) > self.clients_per_round:
            raise ValueError(
                f"round.min_clients is {self.round.min_clients}, "
                f"but a round samples only {self.clients_per_round}"
            )
        return self
