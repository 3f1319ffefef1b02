"""A job's [evaluate], and which metric picks the best round."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, PositiveInt, model_validator

from fedq_protos.names import Importable, importable
from fedq_protos.settings import LISTED, Settings, unknown

Mode = Literal["min", "max"]

# Each built-in metric, and at which end it is better. A matrix is neither.
METRICS: dict[str, Mode | None] = {
    "loss": "min",
    "accuracy": "max",
    "balanced_accuracy": "max",
    "precision": "max",
    "recall": "max",
    "f1": "max",
    "confusion": None,
    "auc": "max",
    "average_precision": "max",
    "mae": "min",
    "rmse": "min",
    "r2": "max",
    "dice": "max",
    "iou": "max",
    "perplexity": "min",
    "c_index": "max",
}
SPLITS = ("train", "validation", "test")
# What may follow a split's name in a key of the history.
FIGURE_NAME = r"\w[\w./@ -]{0,63}"

_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def is_figure_name(name: object) -> bool:
    """The history has its own use for the rest."""
    if not isinstance(name, str) or not re.fullmatch(FIGURE_NAME, name):
        return False
    return name != "examples" and not name.endswith("_uncertainty")


class MetricSettings(Settings):
    name: str
    takes: Literal["predictions", "outputs"] = "predictions"
    args: dict[str, JsonValue] = Field(default_factory=dict)
    # In place of the function's own name, so that it can be listed twice.
    label: str | None = None

    @property
    def is_built_in(self) -> bool:
        return self.name in METRICS

    @property
    def key(self) -> str:
        """In the history: a function's own name, or a class's in snake case."""
        own = self.name.rpartition(":")[2].rpartition(".")[2]
        return self.label or _WORD_START.sub("_", own).lower()

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        if self.is_built_in:
            if self.args or self.label or self.takes != "predictions":
                raise ValueError(f"`takes`, `args` and `label` are for your own, not {self.name}")
        elif ":" not in self.name:
            raise ValueError(unknown("metric", self.name, METRICS))
        elif (importable(self.name) and self.key in ("loss", "accuracy")) or not is_figure_name(
            self.key
        ):
            raise ValueError(f"the history cannot hold a metric called {self.key}; give a `label`")
        return self


class EvaluateSettings(Settings):
    metrics: Annotated[list[MetricSettings], LISTED] = Field(default_factory=list)
    every: PositiveInt = 1
    batch_size: PositiveInt | None = None
    step: Importable | None = None

    @property
    def further_metrics(self) -> list[MetricSettings]:
        return [each for each in self.metrics if each.name != "loss"]

    @model_validator(mode="after")
    def _keys_differ(self) -> Self:
        keys = [each.key for each in self.metrics]
        for key in (key for key in keys if keys.count(key) > 1):
            raise ValueError(f"two metrics would both be recorded as {key}; give one a `label`")
        return self


class Best(Settings):
    metric: str
    mode: Mode
