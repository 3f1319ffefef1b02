"""Scoring the last commit on held-out data, by tasks on workers."""

import math
from typing import NamedTuple

from fedq_common.concurrency import in_thread, task_group
from fedq_common.errors import RunFailed
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.rounds import tasks
from fedq_coordinator.state.plan import Record
from fedq_coordinator.state.store import StoredRun
from fedq_protos.names import POOL
from fedq_protos.privacy import MAX_LOSS
from fedq_protos.reports import EvaluateOutcome, Failed
from fedq_protos.shards import Shard
from fedq_protos.tasks import Evaluate


class _Score(NamedTuple):
    site: str
    weight: float
    scored: EvaluateOutcome


async def score(run: StoredRun, dispatcher: Dispatcher) -> Record:
    """Each split's metrics, weighted by examples over the sites, and those of each private site."""
    async with task_group() as group:
        scoring = {
            split: [
                group.create_task(_score(run, dispatcher, split, shard, client, share))
                for shard in shards
                for client, share in _models(run, shard.site).items()
            ]
            for split, shards in run.plan.held_out.items()
        }
    record: Record = {}
    by_site: dict[str, Record] = {}
    for split, answers in scoring.items():
        scores = [answer.result() for answer in answers]
        record |= _means(split, scores)
        for shard in run.plan.held_out[split]:
            if shard.site != POOL:
                own = _means(split, [each for each in scores if each.site == shard.site])
                by_site.setdefault(shard.site, {}).update(own, **{f"{split}_examples": shard.rows})
    return record | {"sites": dict(by_site)} if by_site else record


def _means(split: str, scores: list[_Score]) -> Record:
    means: Record = {}
    total = sum(each.weight for each in scores)
    for metric in ("loss", "accuracy"):
        values = [getattr(each.scored, metric) for each in scores]
        if None not in values:
            mean = sum(each.weight / total * v for each, v in zip(scores, values, strict=True))
            deviations = [
                each.weight / total * getattr(each.scored, f"{metric}_deviation") for each in scores
            ]
            means |= reported(split, metric, mean, deviations)
    return means


def reported(split: str, metric: str, mean: float, deviations: list[float]) -> Record:
    """A figure for the history. `deviations` are those of the independent noises in it."""
    key = f"{split}_{metric}"
    if not math.isfinite(mean):
        return {key: None}  # for JSON
    if not any(deviations):
        return {key: mean}
    most = MAX_LOSS if metric == "loss" else 1.0
    return {key: min(max(mean, 0.0), most), f"{key}_uncertainty": 2 * math.hypot(*deviations)}


def _models(run: StoredRun, site: str) -> dict[str | None, float]:
    """Whose model to score at a site, and its share. With personal layers each client has one."""
    if not run.plan.blueprint.personal:
        return {None: 1.0}
    counted = run.history[-1]["clients"]
    assert isinstance(counted, list)
    shards = run.plan.clients
    clients = map(str, counted) if site == POOL else (c for c in shards if shards[c].site == site)
    rows = {client: shards[client].rows for client in clients if shards[client].rows}
    return {client: size / sum(rows.values()) for client, size in rows.items()} or {None: 1.0}


async def _score(
    run: StoredRun,
    dispatcher: Dispatcher,
    split: str,
    shard: Shard,
    client: str | None,
    share: float,
) -> _Score:
    noise = run.plan.privacy.scores if run.plan.privacy else None
    task = tasks.inference_task(run, dispatcher.inbox, Evaluate, shard, client, split, noise)
    result = await dispatcher.perform(task)
    if isinstance(outcome := result.outcome, EvaluateOutcome):
        if not run.plan.has_accuracy:  # A worker goes by shapes alone.
            outcome = outcome.model_copy(update={"accuracy": None})
        return _Score(shard.site, share * shard.rows, outcome)
    await in_thread(dispatcher.spool.discard, result)
    why = outcome if isinstance(outcome, Failed) else Failed(reason="it returned no scores")
    place = "" if shard.site == POOL else f" at site {shard.site}"
    raise RunFailed(f"the {split} evaluation of round {task.round} failed{place}: {why.explained}")
