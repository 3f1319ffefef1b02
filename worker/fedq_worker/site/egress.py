"""Which results of a private site's tasks stay in its store, and which may leave."""

from pathlib import Path

from fedq_protos.names import Blob
from fedq_protos.reports import (
    ClientOutcome,
    Failed,
    Outcome,
    PredictOutcome,
    ReceiptOutcome,
    TrainOutcome,
    uploads_in,
)
from fedq_protos.tasks import Assignment, Task, Train
from fedq_worker.blob_cache import Fetcher
from fedq_worker.site.store import SiteStore


def fetching_state_here(store: SiteStore, task: Task, fetch: Fetcher) -> Fetcher:
    owners = {blob: client for client, blob in task.work.states().items()}

    async def fetch_either(blob: Blob, path: Path) -> None:
        if blob in owners:
            await store.load_state(task.run, owners[blob], blob, path)
        else:
            await fetch(blob, path)

    return fetch_either


async def keep_at_site(store: SiteStore, task: Task, outcome: Outcome, outbox: Path) -> Outcome:
    """Only what the task's kind lets leave. A failure takes the place of anything else."""
    if isinstance(outcome, Failed):
        return outcome
    outcome, work = await _without_stored(store, task, outcome, outbox), task.work
    uploads = {each.id for each in uploads_in(outcome)}
    kind, allowed = (
        ("receipt", frozenset[str]()) if task.masking else (work.outcome_kind, work.may_leave_site)
    )
    if outcome.kind != kind or not uploads <= allowed:
        return Failed(reason=f"a task of the kind {task.kind} made what may not leave the site")
    return outcome


async def _without_stored(store: SiteStore, task: Task, outcome: Outcome, outbox: Path) -> Outcome:
    """Store clients' state and predictions, and return the outcome without them."""

    async def keep_state(given: Assignment, done: ClientOutcome) -> ClientOutcome:
        if given.state:
            await store.prune(task.run, given.client, given.first_step, given.state)
        if done.state is None:
            return done
        steps, blob = given.first_step + given.steps, done.state.blob
        await store.save_state(task.run, given.client, steps, blob, outbox / done.state.id)
        return done.model_copy(update={"state": None, "kept": blob})

    if isinstance(outcome, TrainOutcome | ReceiptOutcome) and isinstance(task.work, Train):
        pairs = zip(task.work.clients, outcome.clients, strict=True)
        return outcome.model_copy(update={"clients": [await keep_state(*pair) for pair in pairs]})
    if isinstance(outcome, PredictOutcome) and outcome.outputs and outcome.kept_as:
        await store.put(outcome.kept_as, outbox / outcome.outputs.id)
        return outcome.model_copy(update={"outputs": None})
    return outcome
