"""Making a run's record from its store."""

from datetime import UTC, datetime
from typing import Any

from fedq_coordinator.monitoring.run_record import BestRound, RunRecord
from fedq_coordinator.rounds import early_stopping
from fedq_coordinator.state.store import StoredRun
from fedq_protos.job import Job
from fedq_protos.service import RunInfo


def bare_record(info: RunInfo, *, is_private: bool) -> RunRecord:
    """Of a run whose store is gone, or that did not train."""
    settings = {key: value for key, value in info.settings.items() if key in Job.model_fields}
    return RunRecord(
        **info.model_dump(include={"identifier", "name", "owner", "state"}),
        error=None if is_private else info.error,
        started=_date(info.created),
        ended=_date(info.ended),
        round=info.round,
        rounds=info.rounds,
        is_private=is_private,
        job=_with_stored_parts({"rounds": info.rounds, **settings}, info) if settings else {},
        sources={},
    )


def record_of(info: RunInfo, run: StoredRun, job: Job | None = None) -> RunRecord:
    """`job` is the one that was given, where the caller has it."""
    job = job or run.plan.job
    best = early_stopping.best_round(job, run.history[: run.evaluated])
    is_early = info.state == "finished" and run.head.round < job.rounds
    known = {
        "job": _with_stored_parts(tables_of(job), info),
        # With a guess at one record, the hash of private data would confirm it.
        "sources": {} if job.privacy else run.plan.sources,
        "best": best and BestRound(round=best, metric=job.best_metric),
        "early_stop": _why_early(job) if is_early else None,
    }
    return bare_record(info, is_private=bool(job.privacy)).model_copy(update=known)


def tables_of(job: Job) -> dict[str, Any]:
    """As a job file has them."""
    tables = job.model_dump(mode="json")
    tables["strategy"] = {"name": job.strategy.name, **job.strategy.args}
    tables["evaluate"] = job.evaluate.model_dump(mode="json")  # A dump omits it while unused.
    if job.data.sites:  # A plan has the count that their data turned out to have.
        tables["data"]["clients"] = None
    return tables


def _with_stored_parts(tables: dict[str, Any], info: RunInfo) -> dict[str, Any]:
    """A learner's job names the service's model and datasets."""
    if not info.model:
        return tables
    held_out = {split: name for split, name in info.datasets.items() if split != "train"}
    return tables | {
        "model": tables.get("model", {}) | {"file": info.model},
        "data": tables.get("data", {}) | held_out,
    }


def _why_early(job: Job) -> str | None:
    if not (rule := job.early_stopping):
        return None
    enough = f" by more than {rule.min_delta:g}" if rule.min_delta else ""
    rounds = "scored round" if rule.patience == 1 else f"{rule.patience} scored rounds"
    return f"{job.best_metric} did not improve{enough} in the last {rounds}"


def _date(moment: float | None) -> datetime | None:
    return datetime.fromtimestamp(int(moment), UTC) if moment else None
