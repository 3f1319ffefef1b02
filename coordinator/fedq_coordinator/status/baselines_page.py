"""`fedq baselines`: how the federated model compares with each holder's own, in words and bars."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fedq_coordinator.status.figures import figure
from fedq_coordinator.status.rendering import render
from fedq_protos.metrics import Mode

FEDERATED, POOLED = "federated", "all in one place"
_EVERYONE = "everyone's"


class Comparison(NamedTuple):
    # The key in the history by which the models are compared.
    metric: str
    mode: Mode | None
    # By model, its last round's record.
    records: dict[str, dict[str, Any]]

    def scores(self) -> dict[str, dict[str, dict[str, Any]]]:
        """By whose test data it is, each model's figures."""
        scores = {_EVERYONE: self.records}
        kind = "sites" if "sites" in self.records[FEDERATED] else "by_client"
        for holder, its in self.records[FEDERATED].get(kind, {}).items():
            if self.metric in its:
                scores[f"{holder}'s"] = {k: v[kind][holder] for k, v in self.records.items()}
        return scores

    def verdict(self) -> str:
        values = {name: its.get(self.metric) for name, its in self.records.items()}
        alone = [value for name, value in values.items() if name not in (FEDERATED, POOLED)]
        if not self.mode or (together := values[FEDERATED]) is None:
            return ""
        sign = 1 if self.mode == "max" else -1
        beaten = sum(value is None or sign * together > sign * value for value in alone)
        return (
            f"On everyone's test data, the federated model is better than {beaten} of the "
            f"{len(alone)} that were trained alone."
        )


class _Row(NamedTuple):
    name: str
    width: float
    colour: str
    figure: str


def baselines_page(name: str, comparison: Comparison) -> bytes:
    metric, scores = comparison.metric, comparison.scores()
    values = (its.get(metric) or 0 for models in scores.values() for its in models.values())
    top = max(1.0 * (comparison.mode == "max"), *values) or 1

    def rows(models: dict[str, dict[str, Any]]) -> Iterator[_Row]:
        for model, its in models.items():
            colour = {FEDERATED: "level-0", POOLED: "level-2"}.get(model, "other")
            width = round(100 * max(0, its.get(metric) or 0) / top, 2)
            yield _Row(model, width, colour, figure(its, metric))

    called = metric.removeprefix("test_").replace("_", " ")
    plots = {f"{called} on {whose} test data": [*rows(models)] for whose, models in scores.items()}
    return render("baselines.html", name=name, verdict=comparison.verdict(), plots=plots)
