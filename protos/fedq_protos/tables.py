"""The keys that turn a raw table into examples. docs/tables.md describes them."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    PositiveFloat,
    Tag,
    model_validator,
)

from fedq_protos.settings import Settings
from fedq_protos.wire import Message

MAX_LEVELS = 1000

Missing = Literal["refuse", "drop", "mean"]
Share = Annotated[float, Field(ge=0, lt=1)]


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"unknown encoding {name!r:.40}; give one such as cp1252") from None
    return name


def _as_text(given: Any) -> Any:
    return str(given) if isinstance(given, int | float) else given


def _by_column(given: Any) -> Any:
    names = [given] if isinstance(given, str) else given
    is_list = isinstance(names, list) and all(isinstance(each, str) for each in names)
    return dict.fromkeys(names, []) if is_list else given  # noqa: RUF024 (they are copied)


Encoding = Annotated[str, AfterValidator(_known_encoding)]
Cell = Annotated[str, BeforeValidator(_as_text)]
# By column, its levels. Where none are listed, they are found in the training rows.
Categorical = Annotated[
    dict[str, Annotated[list[Cell], Field(max_length=MAX_LEVELS)]], BeforeValidator(_by_column)
]


class Scale(Settings):
    mean: float
    std: PositiveFloat = 1.0


Normalize = Annotated[
    Annotated[Literal["standard"], Tag("name")] | Annotated[dict[str, Scale], Tag("table")],
    Discriminator(lambda given: "table" if isinstance(given, dict) else "name"),
]


class Holdout(Settings):
    """Shares of each client's own rows, or a column that names each row's split."""

    test: Share = 0.0
    validation: Share = 0.0
    column: str | None = None

    @property
    def shares(self) -> dict[str, float]:
        return {k: v for k, v in {"test": self.test, "validation": self.validation}.items() if v}

    @model_validator(mode="after")
    def _leaves_rows_to_train_on(self) -> Self:
        if self.column and self.shares:
            raise ValueError("give shares or a `column`, not both")
        if not self.column and not 0 < self.test + self.validation < 1:
            raise ValueError("`test` and `validation` must add up to more than 0 and less than 1")
        return self


class Preparation(Message):
    """What a holder's keys ask to have done to its cells."""

    categorical: dict[str, list[str]] = Field(default_factory=dict)
    missing: Missing = "refuse"
    normalize: Normalize | None = None

    @property
    def keys_that_measure(self) -> list[str]:
        """Those that take levels or sums from the rows, each with what to give in its place."""
        is_given = isinstance(self.normalize, dict)
        scales = "normalize = { COLUMN = { mean = ..., std = ... } }"
        measures = {
            "categorical would find its levels in the records; list them, as in "
            'categorical = { COLUMN = ["a", "b"] }': not all(self.categorical.values()),
            f'normalize = "standard" would sum the records without noise; give {scales}': (
                self.normalize == "standard"
            ),
            f'missing = "mean" would sum the records without noise; give the means as {scales}': (
                self.missing == "mean" and not is_given
            ),
        }
        return [reason for reason, applies in measures.items() if applies]
