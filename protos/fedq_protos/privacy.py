"""Differential privacy: what a job asks for, what a task is told, and what a ledger counts."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fedq_protos.settings import Settings
from fedq_protos.wire import Message

# A record counts for at most this much in a noised loss.
MAX_LOSS = 10.0

Accountant = Literal["prv", "rdp"]
Delta = Annotated[float, Field(gt=0, lt=1)]
# Bounded, so that the noise can neither underflow nor overflow in float32.
Scale = Annotated[float, Field(ge=1e-6, le=1e6)]


class PrivacySettings(Settings):
    unit: Literal["record", "client"] = "record"
    epsilon: PositiveFloat | None = None
    noise_multiplier: Scale | None = None
    delta: Delta | None = None
    max_grad_norm: Scale = 1.0
    metric_epsilon: PositiveFloat | None = None
    metric_epsilon_per_batch: PositiveFloat | None = None
    accountant: Accountant = "prv"

    @property
    def noises_metrics(self) -> bool:
        return bool(self.metric_epsilon or self.metric_epsilon_per_batch)

    @property
    def has_target(self) -> bool:
        """Whether some noise depends on the length of the run."""
        return bool(self.epsilon or self.noises_metrics)

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        if bool(self.epsilon) == bool(self.noise_multiplier):
            raise ValueError("give `epsilon` or `noise_multiplier`, and not both")
        if self.metric_epsilon and self.metric_epsilon_per_batch:
            raise ValueError("give `metric_epsilon` or `metric_epsilon_per_batch`, not both")
        if self.noises_metrics and self.unit == "client":
            raise ValueError('metrics are noised record by record, so they need unit = "record"')
        return self


class StepNoise(Message):
    """DP-SGD. The rate of sampling is not here: a worker derives it from the rows it finds."""

    noise: Scale
    max_grad_norm: Scale
    # None: the training loss is withheld.
    loss_noise: Scale | None = None


class ScoreNoise(Message):
    noise: Scale
    accuracy: bool

    @property
    def releases(self) -> int:
        return 1 + self.accuracy


class PlannedRelease(Message):
    """Releases that a run means to ask of a site, which reserves them before the first."""

    split: str
    part: NonNegativeInt
    noise: Scale
    batch_size: PositiveInt | None  # None for a metric, which every record enters
    steps: Annotated[int, Field(ge=0, lt=2**53)]


class Charge(Message):
    """`steps` Gaussian releases, each on a Poisson sample of one part of a split.

    The parts of one division share no record. Nothing is assumed of different divisions.
    """

    split: str = "train"
    division: str = ""
    part: NonNegativeInt = 0
    noise: PositiveFloat
    rate: Annotated[float, Field(gt=0, le=1)]
    steps: NonNegativeInt


class Balance(Message, wire_type="Balance"):
    """Where a ledger stands, in epsilon at its delta."""

    limit: float | None
    delta: float | None  # None until the first entry, if it was left to its default
    spent: float
    # What will have been spent once every reservation is used.
    committed: float
    # The runs that hold a reservation which they have not used up.
    open_runs: list[str]

    @property
    def left(self) -> float | None:
        return None if self.limit is None else max(0.0, self.limit - self.committed)

    def __str__(self) -> str:
        held = self.committed - self.spent
        reserved = f", {held:.3g} more reserved" if held > 0 else ""
        left = "no limit" if self.left is None else f"{self.left:.3g} left of {self.limit:g}"
        delta = f" (delta {self.delta:.3g})" if self.delta else ""
        return f"epsilon {self.spent:.3g} spent{reserved}, {left}{delta}"
