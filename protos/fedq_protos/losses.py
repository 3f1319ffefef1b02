"""A job's train.loss: a name, or a table of a name and its options."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from fedq_protos.names import importable
from fedq_protos.settings import Settings, as_table, unknown

# Each built-in loss, with the options that it takes.
LOSSES: dict[str, tuple[str, ...]] = {
    "cross_entropy": ("label_smoothing", "weight", "ignore_index"),
    "nll": ("weight", "ignore_index"),
    "next_token": ("label_smoothing", "ignore_index"),
    "bce": ("pos_weight",),
    "l2": (),
    "mse": (),
    "l1": (),
    "dice": ("ignore_index",),
    "cox": (),
    "model": ("ignore_index",),
}
BALANCED = "balanced"


def _known(name: str) -> str:
    if name not in LOSSES and ":" not in name:
        raise ValueError(unknown("loss", name, LOSSES))
    return name if name in LOSSES else importable(name)


class Loss(Settings):
    name: Annotated[str, AfterValidator(_known)] = "cross_entropy"
    label_smoothing: Annotated[float, Field(ge=0, le=1)] | None = None
    weight: list[NonNegativeFloat] | Literal["balanced"] | None = None
    pos_weight: NonNegativeFloat | list[NonNegativeFloat] | Literal["balanced"] | None = None
    ignore_index: int | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {key: value for key, value in self if key != "name" and value is not None}

    @property
    def is_built_in(self) -> bool:
        return self.name in LOSSES

    @property
    def is_balanced(self) -> bool:
        return BALANCED in (self.weight, self.pos_weight)

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, given: Any) -> Any:
        return as_table(given, "cross_entropy")

    @model_validator(mode="after")
    def _takes_its_options(self) -> Self:
        for key in sorted(self.options.keys() - LOSSES.get(self.name, ())):
            takers = ", ".join(name for name, options in LOSSES.items() if key in options)
            raise ValueError(f"the loss {self.name} takes no `{key}`; these do: {takers}")
        return self

    @model_serializer(mode="wrap")
    def _as_written(self, _: SerializerFunctionWrapHandler) -> Any:
        """Without options it is just its name, as earlier releases stored it."""
        return {"name": self.name, **self.options} if self.options else self.name
