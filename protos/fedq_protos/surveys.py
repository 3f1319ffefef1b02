"""What a coordinator asks a site before round one, and all that it learns of the site's data."""

from typing import Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat

from fedq_protos.data import Layout, Normalisation, ReadOptions, TextFields, TextTask
from fedq_protos.forms import PolicyReport, RecipeForm
from fedq_protos.privacy import Balance, PlannedRelease
from fedq_protos.secure import ABILITY, Masking
from fedq_protos.statistics import Statistics
from fedq_protos.tables import Preparation
from fedq_protos.tasks import Request
from fedq_protos.wire import Message, added


class Survey(Request, wire_type="Survey"):
    # Those that the job could use, to learn which of them the site can build.
    recipes: list[RecipeForm] = Field(default_factory=list)
    dataset: str | None = None
    reading: ReadOptions = ReadOptions()
    seed: int = 0
    # The job has [privacy], so the site says nothing that it found in a record.
    is_private: bool = False
    # Of a trained model, to ask what it could predict on.
    layout: Layout | None = None
    # All that the run would release here, to ask whether the dataset can afford it.
    planned: list[PlannedRelease] = added([])
    # It asks for all statistics, whichever the dataset's keys need.
    describes: bool = added(False)
    # It asks for those statistics alone, to be summed under masks.
    masking: Masking | None = added(None)

    @property
    def is_secure(self) -> bool:
        """Read from `needs`, which an earlier service passes on as it is."""
        return ABILITY in self.needs

    @property
    def kind(self) -> str:
        return "survey"


class Column(Message):
    dtype: str
    shape: list[NonNegativeInt]  # of one example


class Profile(Message):
    """A dataset's sizes and types, with statistics only where they are needed or asked for."""

    # By split, the size of each client's part.
    rows: dict[str, list[NonNegativeInt]]
    columns: dict[str, Column]
    layout: Layout
    divide_by: PositiveFloat
    normalisation: Normalisation | None = added(None)
    # How its columns nest in an item, if it is a torch Dataset and not a file.
    structure: JsonValue = added(None)
    # Its examples are text, so its tasks need a tokenizer.
    text: TextFields | None = added(None)
    task: TextTask | None = added(None)
    preparation: Preparation = added(Preparation())
    # Of all its clients' training rows.
    statistics: Statistics | None = added(None)
    # The held-out splits that have a part for each client.
    by_client: list[str] = added([])
    # Changes if other rows are held out for the same seed.
    holdout_mark: str | None = added(None)
    # Columns whose values are too large to train on as they are.
    unscaled: list[str] = added([])


class SurveyOutcome(Message):
    kind: Literal["surveyed"] = "surveyed"
    terms: PolicyReport
    datasets: list[str]
    profile: Profile | None
    # If the dataset has a privacy_limit.
    budget: Balance | None = None
    # Why it cannot afford the planned releases.
    over_budget: str | None = added(None)
