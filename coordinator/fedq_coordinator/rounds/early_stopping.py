"""The best round and the decision to stop early, both read off the history."""

import math

from fedq_coordinator.state.plan import Record
from fedq_coordinator.state.store import StoredRun
from fedq_protos.job import Job


def _badness(job: Job, history: list[Record]) -> list[float]:
    """The chosen metric by round, signed so that lower is better."""
    metric = job.best_metric
    sign = -1 if metric.endswith("accuracy") else 1
    values = [record[metric] for record in history if metric in record]
    return [sign * value if isinstance(value, int | float) else math.inf for value in values]


def best_round(job: Job, history: list[Record]) -> int | None:
    badness = _badness(job, history)
    return badness.index(min(badness)) + 1 if badness else None


def _should_stop(job: Job, history: list[Record]) -> bool:
    if job.early_stopping is None:
        return False
    mark, rounds_since = math.inf, 0
    for value in _badness(job, history):
        if value < mark - job.early_stopping.min_delta:
            mark, rounds_since = value, 0
        else:
            rounds_since += 1
    return rounds_since >= job.early_stopping.patience


def is_finished(run: StoredRun) -> bool:
    return run.evaluated == run.plan.job.rounds or _should_stop(run.plan.job, run.history)
