"""The figures as Markdown."""

from collections.abc import Callable

from peers.figures import IDLE_MODEL, MEMORY_TARGET, TARGETS, Figures
from peers.systems import SYSTEMS
from peers.trial import Trial

_BUSY_SHARE = 0.1


def comparison(figures: Figures, models: list[str]) -> str:
    trials = [trial for trial in figures.planned if trial.model in models]
    large = [trial for trial in trials if trial.model != IDLE_MODEL]
    shares = {trial: result.others_cpu_share for trial, result in figures.measured.items()}
    parts = [
        _grid("Seconds a round", figures, trials, figures.seconds, ".3g"),
        _grid("Server's peak above idle, in model sizes", figures, large, figures.model_sizes),
        _grid("CPU used by other processes", figures, trials, shares.get, ".0%"),
        _targets(figures, models),
    ]
    if any(shares.get(trial, 0) > _BUSY_SHARE for trial in trials):
        parts.append(f"Other processes took over {_BUSY_SHARE:.0%} of the CPU: distrust the times.")
    return "\n\n".join(filter(None, parts))


def memory(figures: Figures) -> str:
    rows, costs = [], []
    for trial, result in figures.measured.items():
        if (peak := figures.model_sizes(trial)) is not None:
            later = figures.model_sizes(trial, after_round_1=True)
            broker = figures.model_sizes(trial, "broker")
            name = f"{SYSTEMS[trial.system].title}, {workload_of(trial, figures)}"
            sizes = [f"{each:.1f}" for each in (peak, later, broker)]
            rows.append([name, *sizes, _verdict(peak <= MEMORY_TARGET)])
            # The weights go out once, and each client's come back.
            gigabytes = (1 + trial.clients) * figures.model_bytes[trial.model] / 1e9
            spent = result.cpu_seconds_a_round
            costs.append([name, *(f"{spent[of] / gigabytes:.1f}" for of in ("server", "broker"))])
    columns = ["Coordinator", "After round 1", "Broker", f"Coordinator at most {MEMORY_TARGET}"]
    peaks = _table(["Peak above idle, in model sizes", *columns], rows)
    return f"{peaks}\n\n{_table(['CPU seconds a GB', 'Coordinator', 'Broker'], costs)}"


def workload_of(trial: Trial, figures: Figures) -> str:
    return f"{figures.size_of(trial.model)} x {trial.clients}"


def _grid(
    title: str,
    figures: Figures,
    trials: list[Trial],
    value_of: Callable[[Trial], float | None],
    form: str = ".1f",
) -> str:
    rows: dict[str, list[str]] = {}
    for trial in trials:
        value = value_of(trial)
        cell = "failed" if value is None else format(value, form)
        rows.setdefault(workload_of(trial, figures), []).append(cell)
    systems = dict.fromkeys(SYSTEMS[trial.system].title for trial in trials)
    return _table([title, *systems], [[name, *cells] for name, cells in rows.items()])


def _targets(figures: Figures, models: list[str]) -> str:
    rows = []
    for target in TARGETS:
        if target.model in models and (lead := figures.lead(target)):
            ratio, rival = lead
            all_ran = all(figures.find(name, target.model) for name in target.rivals)
            reached = ratio >= target.times_faster
            rows.append(
                [
                    f"{SYSTEMS[target.system].title}, {figures.size_of(target.model)}",
                    SYSTEMS[rival].title,
                    f"{ratio:.2f}",
                    f"{target.times_faster:.2g}",
                    _verdict(reached) if all_ran or not reached else "not every peer ran",
                ]
            )
    return _table(["Times faster", "Than", "Measured", "Target", "Verdict"], rows)


def _verdict(reached: bool) -> str:
    return "met" if reached else "missed"


def _table(header: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
