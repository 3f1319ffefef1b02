"""A job, table by table. docs/job-file.md describes each key."""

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

from fedq_protos.data import TextTask
from fedq_protos.forms import FormName
from fedq_protos.losses import Loss
from fedq_protos.metrics import METRICS, SPLITS, Best, EvaluateSettings, Mode
from fedq_protos.model_spec import LIGHTNING, Arithmetic, Precision
from fedq_protos.names import POOL, Importable, SiteName, importable
from fedq_protos.optimizers import Optimizer, Sgd
from fedq_protos.privacy import PrivacySettings
from fedq_protos.schedules import Constant, Schedule
from fedq_protos.settings import LISTED, Settings, as_table
from fedq_protos.sources import FilePath, HubNameOrFolder, Source
from fedq_protos.tasks import Compression, Named, StepOptions
from fedq_protos.wire import added

_NAME_AND_RATES: Any = {"name": True, "lr": True, "groups": {"__all__": {"lr"}}}
_ONE_ORIGIN = "give one of `train`, `factory`, or `sites` with `dataset`"


class ModelSettings(Settings):
    factory: Importable | None = None
    args: dict[str, JsonValue] = Field(default_factory=dict)
    file: FilePath | None = None
    weights: FilePath | None = None
    form: FormName | None = None
    output: str | NonNegativeInt | None = None
    freeze: Annotated[list[str], LISTED] = added([])
    pretrained: HubNameOrFolder | None = added(None)
    task: Literal[TextTask, "token_classification"] | None = added(None)
    lora: dict[str, JsonValue] | None = added(None)
    flower: Importable | None = added(None)

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if sum(map(bool, (self.factory, self.file, self.pretrained, self.flower))) != 1:
            raise ValueError("give `factory` or `file`, and not both; or `pretrained`, or `flower`")
        if self.args and self.file:
            raise ValueError("`args` needs `factory`")
        if (self.task or self.lora is not None) and not self.pretrained:
            raise ValueError("`task` and `lora` need `pretrained`")
        return self


class DataSettings(Source):
    sites: Annotated[list[SiteName], LISTED] = Field(default_factory=list)
    dataset: str | None = None

    @property
    def population(self) -> int:
        """0 while only a factory, the sites or a column know it."""
        return self.clients or (0 if self.partition else len(self.train))

    @property
    def has_examples(self) -> bool:
        return bool(self.train or self.factory or self.dataset)

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if sum(map(bool, (self.train, self.factory, self.dataset))) > 1:
            raise ValueError(_ONE_ORIGIN)
        if self.sites and (self.files or self.partition):
            raise ValueError("each site decides its own `test`, `validation` and `partition`")
        if POOL in self.sites or len(set(self.sites)) < len(self.sites):
            raise ValueError(f"`sites` must list each private site once, and not {POOL!r}")
        return self


def _step(name: str) -> str:
    return name if name == LIGHTNING else importable(name)


class TrainSettings(Settings):
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    batch_size: Annotated[list[PositiveInt], LISTED] = Field(default=[32])
    shuffle: bool = True
    loss: Loss = Loss()
    optimizer: Optimizer = Sgd()
    schedule: Schedule = Constant()
    keep_optimizer_state: bool | None = None
    threads: PositiveInt = 1
    precision: Precision = added("fp32")
    channels_last: bool = added(False)
    clip_grad_norm: PositiveFloat | None = added(None)
    accumulate: PositiveInt = added(1)
    step: Annotated[str, AfterValidator(_step)] | None = added(None)
    fit: Importable | None = added(None)
    args: dict[str, JsonValue] = added({})

    @property
    def step_options(self) -> StepOptions:
        return StepOptions(clip_grad_norm=self.clip_grad_norm, accumulate=self.accumulate)

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(precision=self.precision, channels_last=self.channels_last)

    @property
    def named_optimizer(self) -> Named:
        """Without the learning rate, which may change from round to round."""
        args = self.optimizer.model_dump(exclude=_NAME_AND_RATES)
        return Named(name=self.optimizer.name, args=args)

    @model_validator(mode="after")
    def _epochs_or_steps(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("give `epochs` or `steps`, not both")
        if self.step and self.fit:
            raise ValueError("give `step` or `fit`, not both")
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


# The keys of [round] that only say how long to wait and for whom, so a resume may change them.
WAITING_KEYS = ("deadline", "min_clients", "stall_timeout")


class CheckpointSettings(Settings):
    every: PositiveInt | None = None
    keep: PositiveInt | None = None
    best: str | Best | None = None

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
    evaluate: EvaluateSettings = added(EvaluateSettings())
    secure_aggregation: bool = added(False)

    def rates(self, round_number: int) -> list[float]:
        """The optimizer's learning rate, then each group's. A schedule by step comes on top."""
        optimizer, schedule = self.train.optimizer, self.train.schedule
        factor = schedule.factor(round_number, self.rounds) if schedule.unit == "round" else 1
        own = (optimizer.lr if each.lr is None else each.lr for each in optimizer.groups)
        return [rate * factor for rate in (optimizer.lr, *own)]

    @property
    def scoring_batch_size(self) -> int:
        return self.evaluate.batch_size or max(self.train.batch_size)

    @property
    def functions(self) -> dict[str, str]:
        """The user's code that workers will import besides the model and the data, by its key."""
        named = {
            "train.loss": self.train.loss.name,
            "train.step": self.train.step,
            "train.fit": self.train.fit,
            "evaluate.step": self.evaluate.step,
            "data.collate": self.data.collate,
            "strategy.name": self.strategy.name,
            "model.flower": self.model.flower,
        } | {f"evaluate.metrics.{each.key}": each.name for each in self.evaluate.metrics}
        return {key: name for key, name in named.items() if name and ":" in name}

    @property
    def resolved_compression(self) -> Compression | None:
        return self.compression.resolved() if self.compression else None

    @property
    def clients_per_round(self) -> int:
        return max(1, round(self.round.fraction * self.data.population))

    @property
    def keeps_optimizer_state(self) -> bool:
        chosen = self.train.keep_optimizer_state
        is_alone = self.data.population == 1 and len(self.data.sites) < 2
        return is_alone if chosen is None else chosen

    @property
    def protects(self) -> Literal["record", "client"] | None:
        return self.privacy.unit if self.privacy else None

    @property
    def best_metric(self) -> str:
        best = self.checkpoints.best
        return best.metric if isinstance(best, Best) else best or "validation_loss"

    @property
    def best_mode(self) -> Mode | None:
        best = self.checkpoints.best
        return (
            best.mode if isinstance(best, Best) else METRICS.get(self.best_metric.partition("_")[2])
        )

    def for_clients(self, count: int) -> "Job":
        """The job once its population is known. Raises ValidationError if that does not suit it."""
        tables = self.model_dump()
        tables["data"]["clients"] = self.data.clients if self.data.population else count
        return Job.model_validate(tables)

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_a_pretrained_model(cls, given: Any) -> Any:
        """It brings its own loss, and its task says how rows of text become examples."""
        model = given.get("model") if isinstance(given, dict) else None
        if not (isinstance(model, dict) and model.get("pretrained")):
            return given
        defaults = {"train": {"loss": "model"}}
        if model.get("task") in ("seq2seq", "classification"):
            defaults["data"] = {"task": model["task"]}
        tables = {name: given.get(name, {}) for name in defaults}
        return given | {k: defaults[k] | v for k, v in tables.items() if isinstance(v, dict)}

    @model_validator(mode="after")
    def _names_its_data(self) -> Self:
        data = self.data
        if self.model.flower:
            if data.has_examples or not (data.clients or data.sites):
                raise ValueError(
                    "data: Flower clients read their own data, so give only `clients` or `sites`"
                )
        elif data.sites and not data.dataset:
            raise ValueError(
                "data: `sites` needs `dataset`: a job names a site's data, never a path"
            )
        elif not data.has_examples:
            raise ValueError(f"data: {_ONE_ORIGIN}")
        if data.text and self.model.task == "token_classification":
            raise ValueError(
                "data: token classification takes its items from a factory, not `text`"
            )
        if self.model.pretrained and data.task not in (None, self.model.task or "causal_lm"):
            raise ValueError(f'data.task is "{data.task}", so model.task must be too')
        return self

    @model_validator(mode="after")
    def _best_has_a_direction(self) -> Self:
        split, _, name = self.best_metric.partition("_")
        if split not in SPLITS or not name:
            example = f"validation_{self.best_metric}"
            raise ValueError(f"checkpoints.best: give a key of the history, such as {example!r}")
        if name == "confusion":
            raise ValueError("checkpoints.best: a confusion matrix is not one number")
        if not self.best_mode:
            raise ValueError(
                f"checkpoints.best: {name} is not built in, so say which way is better: "
                f'{{ metric = "{self.best_metric}", mode = "max" }}'
            )
        return self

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
