"""The best round and the decision to stop early, both read off the history."""

import math
from collections import Counter

from fedq_common.errors import RunFailed
from fedq_coordinator.state.plan import MISSING_SITES, Record
from fedq_coordinator.state.store import StoredRun
from fedq_protos.job import Job
from fedq_protos.metrics import SPLITS
from fedq_protos.settings import unknown


def _badness(job: Job, history: list[Record]) -> dict[str, dict[int, float]]:
    """The chosen metric for each round that has it, signed so that lower is better.

    They are grouped by who was missing, since only scores on the same rows can be compared.
    """
    metric, sign = job.best_metric, -1 if job.best_mode == "max" else 1
    groups: dict[str, dict[int, float]] = {}
    for number, record in enumerate(history, 1):
        if metric in record:
            badness = sign * v if isinstance(v := record[metric], int | float) else math.inf
            groups.setdefault(" ".join(_missing(job, record)), {})[number] = badness
    return groups


def _missing(job: Job, record: Record) -> list[str]:
    sites = None if job.best_metric.startswith("train") else record.get(MISSING_SITES)
    return [*map(str, sites)] if isinstance(sites, list) else []


def best_round(job: Job, history: list[Record]) -> int | None:
    """Among rounds that lack the same sites.

    Other rounds take over if they lack fewer, or once they have become the more. The best is
    then always the round just scored, whose weights are still there.
    """
    rounds = sorted(
        (number, badness, missing)
        for missing, group in _badness(job, history).items()
        for number, badness in group.items()
    )
    best, least, lacks, counts = None, math.inf, "", Counter[str]()
    for number, badness, missing in rounds:
        counts[missing] += 1
        is_fuller = len(missing.split()) < len(lacks.split())
        if best is None or is_fuller or counts[missing] > counts[lacks]:
            best, least, lacks, counts = number, badness, missing, Counter([missing])
        elif missing == lacks and badness < least:
            best, least = number, badness
    return best


def require_best_metric(job: Job, record: Record) -> None:
    """Of a round that has been scored. Only then is it certain what the user's code returns."""
    is_lacking = job.best_metric not in record and not _missing(job, record)
    if (job.checkpoints.best or job.early_stopping) and is_lacking:
        figures = (key for key in record if key.startswith(SPLITS))
        raise RunFailed(f"checkpoints.best: {unknown('metric', job.best_metric, figures)}")


def _should_stop(job: Job, history: list[Record]) -> bool:
    if job.early_stopping is None:
        return False
    mark, rounds_since = math.inf, 0
    for value in max(_badness(job, history).values(), key=max, default={}).values():
        if value < mark - job.early_stopping.min_delta:
            mark, rounds_since = value, 0
        else:
            rounds_since += 1
    return rounds_since >= job.early_stopping.patience


def is_finished(run: StoredRun) -> bool:
    job, history = run.plan.job, run.history
    if run.evaluated < len(history):  # A metric of training is there before the round's scores.
        history = history[: run.evaluated]
    return run.evaluated == job.rounds or _should_stop(job, history)
