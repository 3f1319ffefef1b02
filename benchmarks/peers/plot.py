"""The figures as bars: a column for each workload, with time above and memory below."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from peers.figures import IDLE_MODEL, Figures
from peers.systems import OURS, SYSTEMS
from peers.tables import workload_of
from peers.trial import Trial


def draw(figures: Figures, models: list[str], path: Path) -> None:
    figure = Figure(figsize=(3 + 3 * len(models), 5.2), layout="constrained")
    columns = figure.subplots(2, len(models), sharey=True, squeeze=False).T
    for model, (time, memory) in zip(models, columns, strict=True):
        trials = [trial for trial in figures.planned if trial.model == model]
        time.set_title(f"{workload_of(trials[0], figures)} clients")
        _bars(time, {trial: figures.seconds(trial) for trial in trials}, "Seconds a round", ".3g")
        if model == IDLE_MODEL:
            idle = {trial: _idle_megabytes(figures, trial) for trial in trials}
            _bars(memory, idle, "Server's idle memory, MB", ".0f")
        else:
            sizes = {trial: figures.model_sizes(trial) for trial in trials}
            _bars(memory, sizes, "Server's peak above idle, in model sizes", ".1f")
    columns[0][0].invert_yaxis()
    figure.suptitle("Federated averaging on loopback, without training. Shorter is better.")
    figure.savefig(path, dpi=100)


def _idle_megabytes(figures: Figures, trial: Trial) -> float | None:
    result = figures.measured.get(trial)
    return result.server.median_after_round_1 / 1e6 if result else None


def _bars(axes: Axes, values: dict[Trial, float | None], label: str, form: str) -> None:
    bars = axes.barh(
        [SYSTEMS[trial.system].title for trial in values],
        [value or 0 for value in values.values()],
        color=["C0" if trial.system in OURS else "darkgray" for trial in values],
    )
    texts = ["failed" if value is None else format(value, form) for value in values.values()]
    axes.bar_label(bars, texts, padding=3)
    axes.set_xlabel(label)
    axes.margins(x=0.18)
    axes.spines[["top", "right"]].set_visible(False)
