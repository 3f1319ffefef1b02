"""How files become examples, in the same way at every client."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from fedq_protos.names import importable
from fedq_protos.settings import LISTED, Settings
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


class ReadOptions(Settings):
    """The keys that a job's [data] and a site's dataset share."""

    label: str | None = None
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
