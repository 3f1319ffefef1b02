"""How files become examples, in the same way at every client."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from fedq_protos.settings import Settings
from fedq_protos.wire import Message, added

# The split that has no labels.
PREDICT = "predict"


class ReadOptions(Settings):
    """The keys that a job's [data] and a site's dataset share."""

    label: str | None = None
    sample_weight: str | None = None
    features: list[str] | None = None
    classes: list[str] | None = None
    shape: list[PositiveInt] | None = None
    divide_by: PositiveFloat | None = None
    decimal: Literal[".", ","] | None = None


class Layout(Message):
    """What the positions in a model's input and output stand for."""

    # A table's columns, in the order of the model's inputs.
    features: list[str] | None = None
    # Text labels, in the order of their indices.
    classes: list[str] | None = None
    # Only in a site's profile: the number that its torch datasets give each class, by a hash of
    # the class's name.
    numbering: dict[str, int] = added({})
