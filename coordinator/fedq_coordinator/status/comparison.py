"""Several runs on shared axes. Those that differ only in their seed become one mean."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedq_coordinator.dispatch.wording import some
from fedq_coordinator.monitoring.run_record import RunRecord
from fedq_coordinator.monitoring.status_source import History, Round, curves_of, last_scored
from fedq_coordinator.status.charts import Chart, Curve, bounded, chart, is_finite, nth_style
from fedq_coordinator.status.settings import Settings, differing, summary

_SEED = "seed"


class Compared(NamedTuple):
    name: str
    record: RunRecord | None
    history: History


class Group(NamedTuple):
    label: str
    style: str
    runs: list[Compared]
    # Those that differ between the runs. None if they were not recorded.
    settings: Settings | None
    # Each run's last scores, or their mean, and the rounds that they are from.
    scores: Round
    rounds: list[int]


class Comparison(NamedTuple):
    groups: list[Group]
    setting_keys: list[str]
    score_keys: list[str]
    charts: list[Chart]


def compare(runs: Sequence[Compared]) -> Comparison:
    recorded = {n: run.record for n, run in enumerate(runs) if run.record and run.record.job}
    settings = dict(zip(recorded, differing([*recorded.values()]), strict=True))
    members = _alike(runs, settings)
    of_groups = [
        _joined([settings[n] for n in its]) if its[0] in settings else None for its in members
    ]
    grouped = [[runs[n] for n in its] for its in members]
    # By key, the curves of all runs come in the order of one run's.
    rounds = [record for run in runs for record in run.history]
    keys = [key for names in curves_of(rounds).values() for key in names]
    groups = [
        _group(label, nth_style(n), its, of_groups[n], keys)
        for n, (label, its) in enumerate(zip(_labels(grouped, of_groups), grouped, strict=True))
    ]
    histories = [run.history for run in runs]
    return Comparison(
        groups,
        setting_keys=list(next(iter(settings.values()), ())),
        score_keys=[key for key in keys if any(key in group.scores for group in groups)],
        charts=[chart(key, [_curve(each, key) for each in groups], histories) for key in keys],
    )


def _alike(runs: Sequence[Compared], settings: dict[int, Settings]) -> list[list[int]]:
    """A run that did not finish stands alone. So does a seed that came before, since a repeat
    would make the deviation seem smaller than it is.
    """
    groups: dict[object, list[int]] = {}
    seen = set()
    for number, run in enumerate(runs):
        key: object = number
        if number in settings and run.record and run.record.state == "finished":
            if (whole := tuple(settings[number].items())) not in seen:
                key = tuple(each for each in whole if each[0] != _SEED)
            seen.add(whole)
        groups.setdefault(key, []).append(number)
    return list(groups.values())


def _joined(alike: list[Settings]) -> Settings:
    return {key: ", ".join(dict.fromkeys(each[key] for each in alike)) for key in alike[0]}


def _labels(groups: list[list[Compared]], settings: list[Settings | None]) -> list[str]:
    """Their names, and as much more as it takes to tell them apart."""
    names = [some(list(dict.fromkeys(run.name for run in group))) for group in groups]
    labels = []
    for name, own in zip(names, settings, strict=True):
        namesakes = [its or {} for other, its in zip(names, settings, strict=True) if other == name]
        unlike = {k: v for k, v in (own or {}).items() if any(e.get(k) != v for e in namesakes)}
        told = summary({k: v for k, v in unlike.items() if k != _SEED} or unlike)
        labels.append(f"{name} ({told})" if told else name)
    repeats = Counter(labels)
    return [
        f"{label} {group[0].record.identifier}" if repeats[label] > 1 and group[0].record else label
        for label, group in zip(labels, groups, strict=True)
    ]


def _group(
    label: str, style: str, runs: list[Compared], settings: Settings | None, keys: list[str]
) -> Group:
    lasts = [last_scored(run.history) for run in runs]
    scores = dict(lasts[0]) if len(runs) == 1 else {}
    for key in keys if len(runs) > 1 else ():
        scores |= _mean(lasts, key) if all(key in each for each in lasts) else {}
    rounds = sorted({each["round"] for each in lasts if each})
    return Group(label, style, runs, settings, scores, rounds)


def _curve(group: Group, key: str) -> Curve:
    if len(group.runs) == 1:
        return Curve(key, group.label, group.style, group.runs[0].history)
    by_round = [{each["round"]: each for each in run.history if key in each} for run in group.runs]
    # Where only some of them go on, a mean would jump for no reason but that.
    shared = (number for number in by_round[0] if all(number in its for its in by_round))
    means = [{"round": n, **_mean([its[n] for its in by_round], key)} for n in shared]
    return Curve(key, group.label, group.style, means, spread=f"{key}_uncertainty")


def _mean(records: Sequence[Round], key: str) -> dict[str, Any]:
    """With the sample's standard deviation. One value that is not finite makes it so too."""
    if not all(is_finite(each[key]) for each in records):
        return {key: None}
    values = [bounded(each[key]) for each in records]
    return {key: statistics.fmean(values), f"{key}_uncertainty": statistics.stdev(values)}
