"""A job's train.schedule: what the learning rate is multiplied by in each round or step."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from fedq_protos.settings import Settings, named
from fedq_protos.wire import added


class _Schedule(Settings):
    warmup: NonNegativeInt = 0
    unit: Literal["round", "step"] = added("round")

    @property
    def spans_the_run(self) -> bool:
        """Then more rounds would change the rates of those already trained."""
        return False

    def factor(self, number: int, last: int) -> float:
        """For the round or step of this number, counted from 1 to `last`."""
        if number <= self.warmup:
            return number / (self.warmup + 1)
        return self._decay(number - 1 - self.warmup, last - self.warmup)

    def _decay(self, done: int, in_all: int) -> float:
        return 1.0


class Constant(_Schedule):
    name: Literal["constant"] = "constant"


class StepDecay(_Schedule):
    name: Literal["step"] = "step"
    gamma: Annotated[float, Field(gt=0, le=1)]
    every: PositiveInt = 1

    def _decay(self, done: int, in_all: int) -> float:
        return self.gamma ** (done // self.every)


class _ToAFloor(_Schedule):
    # How long the fall takes, in the schedule's unit. By default, until the run ends.
    rounds: PositiveInt | None = added(None)
    steps: PositiveInt | None = added(None)
    floor: Annotated[float, Field(ge=0, le=1)] = 0.0

    @property
    def spans_the_run(self) -> bool:
        return not (self.rounds or self.steps)

    def _decay(self, done: int, in_all: int) -> float:
        share = min(done / (self.rounds or self.steps or max(1, in_all)), 1)
        return self.floor + (1 - self.floor) * self._height(share)

    def _height(self, share: float) -> float:
        return 1 - share

    @model_validator(mode="after")
    def _length_is_in_its_unit(self) -> Self:
        if self.rounds if self.unit == "step" else self.steps:
            raise ValueError(f'with unit = "{self.unit}", its length is `{self.unit}s`')
        return self


class Linear(_ToAFloor):
    name: Literal["linear"] = "linear"


class Cosine(_ToAFloor):
    name: Literal["cosine"] = "cosine"

    @model_validator(mode="after")
    def _has_its_rounds(self) -> Self:
        if self.unit == "round" and not self.rounds:
            raise ValueError("train.schedule.rounds is required, so that the run can be extended")
        return self

    def _height(self, share: float) -> float:
        return (1 + math.cos(math.pi * share)) / 2


Schedule = Annotated[
    Constant | StepDecay | Cosine | Linear, Field(discriminator="name"), named("constant")
]
