"""A job's train.optimizer."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    model_validator,
)

from fedq_protos.settings import BelowOne, Settings, named
from fedq_protos.wire import added


class _OpenTable(BaseModel):
    """Its further keys are arguments of a class in torch.optim, which checks them."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, extra="allow")
    __pydantic_extra__: dict[str, JsonValue]


class ParameterGroup(_OpenTable):
    match: str
    lr: NonNegativeFloat | None = None


class _Checked(Settings):
    groups: list[ParameterGroup] = added([])


class Sgd(_Checked):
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


class _AdamFamily(_Checked):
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


# Torch's own defaults.
_RATES = {
    "adadelta": 1.0,
    "adafactor": 0.01,
    "adagrad": 0.01,
    "adamax": 0.002,
    "asgd": 0.01,
    "muon": 0.001,
    "nadam": 0.002,
    "radam": 0.001,
    "rmsprop": 0.01,
    "rprop": 0.01,
    "sparse_adam": 0.001,
}


class OtherOptimizer(_OpenTable):
    name: Literal[*_RATES]  # type: ignore[valid-type]
    lr: NonNegativeFloat
    groups: list[ParameterGroup] = added([])

    @model_validator(mode="before")
    @classmethod
    def _with_its_usual_rate(cls, given: Any) -> Any:
        return (
            {"lr": _RATES.get(given.get("name", ""))} | given if isinstance(given, dict) else given
        )


Optimizer = Annotated[
    Sgd | Adam | AdamW | OtherOptimizer, Field(discriminator="name"), named("sgd")
]
