"""Scoring the last commit on held-out data, by tasks on workers."""

import math

from fedq_common.concurrency import in_thread, task_group
from fedq_common.errors import RunFailed
from fedq_coordinator import tasks
from fedq_coordinator.dispatcher import Dispatcher
from fedq_coordinator.plan import Record
from fedq_coordinator.store import StoredRun
from fedq_protos.reports import Failed, Scored


async def score(run: StoredRun, dispatcher: Dispatcher) -> Record:
    models = _models(run)
    async with task_group() as group:
        scoring = {
            split: [group.create_task(_score(run, dispatcher, split, model)) for model in models]
            for split in run.plan.held_out
        }
    scores: Record = {}
    for split, answers in scoring.items():
        for metric in ("loss", "accuracy"):
            values = [getattr(answer.result(), metric) for answer in answers]
            if None not in values:
                mean = sum(share * v for share, v in zip(models.values(), values, strict=True))
                scores[f"{split}_{metric}"] = mean if math.isfinite(mean) else None  # for JSON
    return scores


def _models(run: StoredRun) -> dict[str | None, float]:
    """Whose model to score, and its share of the mean. With personal layers each client has one."""
    if not run.plan.recipe.personal:
        return {None: 1.0}
    counted = run.history[-1]["clients"]
    assert isinstance(counted, list)
    rows = {str(client): run.plan.clients[str(client)].rows for client in counted}
    return {client: size / sum(rows.values()) for client, size in rows.items() if size}


async def _score(run: StoredRun, dispatcher: Dispatcher, split: str, client: str | None) -> Scored:
    task = tasks.evaluation_task(run, dispatcher.inbox, split, client)
    result = await dispatcher.perform(task)
    if isinstance(outcome := result.outcome, Scored):
        return outcome
    await in_thread(dispatcher.spool.discard, result)
    why = outcome if isinstance(outcome, Failed) else Failed(reason="it returned no scores")
    detail = f"{why.reason}\n\n{why.traceback or ''}".rstrip()
    raise RunFailed(f"the {split} evaluation of round {task.round} failed: {detail}")
