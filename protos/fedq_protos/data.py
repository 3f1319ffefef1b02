"""How files become examples, in the same way at every client."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from fedq_protos.names import importable
from fedq_protos.settings import LISTED, Settings
from fedq_protos.tables import (
    Categorical,
    Cell,
    Encoding,
    Holdout,
    Missing,
    Normalize,
    Preparation,
    Scale,
)
from fedq_protos.wire import Message, added

# The split that has no labels.
PREDICT = "predict"
PAD = "pad"

TextTask = Literal["causal_lm", "seq2seq", "classification"]


def _collate(name: str) -> str:
    return name if name == PAD else importable(name)


class TextFields(Settings):
    """Which fields of a JSONL row hold its text."""

    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    column: str | None = None
    max_length: Annotated[int, Field(ge=2, le=2**20)] = 512

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        kinds = self.prompt, self.messages, self.column
        if sum(map(bool, kinds)) != 1 or bool(self.prompt) != bool(self.completion):
            raise ValueError("give `prompt` with `completion`, or `messages`, or `column`")
        return self


class Normalisation(Message):
    """By channel, for inputs that have been divided by `divide_by`."""

    mean: list[float]
    std: list[float]


Label = Annotated[
    Annotated[str, Tag("one")] | Annotated[list[str], Field(min_length=1), Tag("several")],
    Discriminator(lambda given: "several" if isinstance(given, list) else "one"),
]


class ReadOptions(Settings):
    """The keys that a job's [data] and a site's dataset share."""

    label: Label | None = None
    sample_weight: str | None = None
    features: list[str] | None = None
    classes: list[str] | None = None
    shape: list[PositiveInt] | None = None
    divide_by: PositiveFloat | None = None
    decimal: Literal[".", ","] | None = None
    mean: Annotated[list[float], LISTED] | None = added(None)
    std: Annotated[list[PositiveFloat], LISTED] | None = added(None)
    text: TextFields | None = added(None)
    task: TextTask | None = added(None)
    collate: Annotated[str, AfterValidator(_collate)] | None = added(None)
    format: Literal["csv", "tsv", "parquet", "jsonl", "xlsx"] | None = added(None)
    encoding: Encoding | None = added(None)
    columns: Annotated[list[str], Field(min_length=2)] | None = added(None)
    # Where `classes` was given as a table: by class, the labels that stand for it.
    spellings: dict[str, Annotated[list[Cell], LISTED]] | None = added(None)
    id: str | None = added(None)
    drop: Annotated[list[str], LISTED] | None = added(None)
    categorical: Categorical | None = added(None)
    missing: Missing | None = added(None)
    normalize: Normalize | None = added(None)
    holdout: Holdout | None = added(None)

    @property
    def labels(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label or []

    @property
    def only_label(self) -> str | None:
        """For the formats that take no list."""
        return next(iter(self.labels), None)

    @property
    def preparation(self) -> Preparation:
        return Preparation(
            categorical=self.categorical or {},
            missing=self.missing or "refuse",
            normalize=self.normalize,
        )

    @property
    def table_keys(self) -> list[str]:
        """Those in use that mean nothing but for a table."""
        keys = ("columns", "id", "drop", "categorical", "missing", "normalize")
        forms = {"label, as a list": len(self.labels) > 1, "classes, as a table": self.spellings}
        return [key for key in keys if getattr(self, key)] + [k for k, v in forms.items() if v]

    @property
    def file_keys(self) -> list[str]:
        """Those in use that mean nothing for a factory's datasets."""
        keys = ReadOptions.model_fields.keys() - {"collate", "task"}
        return [
            key
            for key in ReadOptions.model_fields
            if key in keys and getattr(self, key) is not None
        ]

    @property
    def normalisation(self) -> Normalisation | None:
        return Normalisation(mean=self.mean, std=self.std) if self.mean and self.std else None

    @model_validator(mode="before")
    @classmethod
    def _classes_may_merge_labels(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(table := given.get("classes"), dict):
            return given | {"classes": list(table), "spellings": table}
        return given

    @model_validator(mode="after")
    def _table_keys_go_together(self) -> Self:
        if self.spellings and list(self.spellings) != self.classes:
            raise ValueError("give the spellings in `classes`, as a table")
        if len(self.labels) > 1 and self.classes:
            raise ValueError("several columns of labels must be numbers; remove `classes`")
        if self.categorical and self.shape:
            raise ValueError("`categorical` changes the number of inputs; remove `shape`")
        if self.normalize and (self.mean or self.divide_by):
            raise ValueError("`normalize` scales the inputs; remove `divide_by`, `mean` and `std`")
        return self

    @model_validator(mode="after")
    def _mean_goes_with_std(self) -> Self:
        if (self.mean, self.std) != (None, None) and not 0 < len(self.mean or []) == len(
            self.std or []
        ):
            raise ValueError("give `mean` and `std` together, with one number for each channel")
        return self


class Layout(Message):
    """What the positions in a model's input and output stand for."""

    # A table's columns, in the order of the model's inputs.
    features: list[str] | None = None
    # Text labels, in the order of their indices.
    classes: list[str] | None = None
    # Only in a site's profile: the number that its torch datasets give each class, by a hash of
    # the class's name.
    numbering: dict[str, int] = added({})
    # Of each categorical column, which gives an input for each. "" is that of a missing cell.
    levels: dict[str, list[str]] = added({})
    # By column: what a missing cell becomes, and then what is subtracted and divided by.
    fills: dict[str, float] = added({})
    scales: dict[str, Scale] = added({})
    # What becomes of a new row with a missing cell.
    missing: Missing = added("refuse")
    # The column that is copied into predictions, and those of `drop` that some table has.
    id: str | None = added(None)
    dropped: list[str] = added([])

    @property
    def changes_cells(self) -> bool:
        return bool(self.levels or self.fills or self.scales)
