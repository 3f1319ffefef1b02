"""What only the holders can add to a plan. It is asked for before round one, and committed."""

from collections.abc import Awaitable, Callable

import numpy as np
import structlog

from fedq_common.concurrency import in_thread
from fedq_common.errors import RunFailed
from fedq_common.tensors import TensorFile
from fedq_common.updates.pairwise_sum import is_averaged
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.rounds import tasks
from fedq_coordinator.rounds.attendance import from_a_quorum, from_any_site
from fedq_coordinator.state.store import StoredRun
from fedq_protos.reports import CountOutcome, Failed, Result, TrainOutcome
from fedq_protos.tasks import CountLabels, Initialize, Task

log = structlog.get_logger()

BALANCED_WITHOUT = "the loss is balanced without the labels of absent sites"


async def prepare(
    run: StoredRun, dispatcher: Dispatcher, count_labels: Callable[[], Awaitable[list[int]]]
) -> None:
    blueprint = run.plan.blueprint
    if blueprint.is_flower and not run.plan.parameters:
        await _fetch_first_weights(run, dispatcher)
    options = blueprint.loss_options
    if run.plan.job.train.loss.is_balanced and not (options.weight or options.pos_weight):
        await _balance_the_loss(run, await count_labels())


def task_for(
    run: StoredRun, dispatcher: Dispatcher, kind: type[CountLabels | Initialize], client: str
) -> Task:
    shard = run.plan.clients[client]
    return tasks.inference_task(run, dispatcher.inbox, kind, shard, client, "prepare")


async def _ask(
    run: StoredRun, dispatcher: Dispatcher, kind: type[CountLabels | Initialize], client: str
) -> Result:
    result = await dispatcher.perform(task_for(run, dispatcher, kind, client))
    if result.outcome.kind == kind.outcome_kind:
        return result
    await in_thread(dispatcher.spool.discard, result)
    why = result.outcome.explained if isinstance(result.outcome, Failed) else "it gave no answer"
    raise RunFailed(f"client {client} failed before the first round: {why}")


async def _fetch_first_weights(run: StoredRun, dispatcher: Dispatcher) -> None:
    """From one client, as Flower's server takes them."""
    first_at: dict[str, str] = {}
    for client, shard in run.plan.clients.items():
        first_at.setdefault(shard.site, client)
    result = await from_any_site(
        run.plan,
        dispatcher,
        "fetching the first weights",
        first_at,
        lambda site: _ask(run, dispatcher, Initialize, first_at[site]),
    )

    def adopt() -> None:
        assert isinstance(result.outcome, TrainOutcome)
        try:
            if not (upload := result.outcome.update):
                raise ValueError("there are none")
            specs = TensorFile(path := dispatcher.spool.path(result, upload.id)).specs
            if not (
                parameters := [name for name, spec in specs.items() if is_averaged(spec.dtype)]
            ):
                raise ValueError("none of them holds floats")
        except ValueError as error:
            dispatcher.spool.discard(result)
            raise RunFailed(f"the client's first parameters cannot be trained: {error}") from None
        run.blobs.adopt(upload.blob, path)
        plan = run.plan.model_copy(update={"parameters": parameters})
        run.amend(plan, {}, run.head.model_copy(update={"weights": upload.blob}))

    await in_thread(adopt)


async def count_labels(run: StoredRun, dispatcher: Dispatcher) -> list[int]:
    work = [
        (shard.site, _ask(run, dispatcher, CountLabels, client))
        for client, shard in run.plan.clients.items()
        if shard.rows
    ]
    results, missing = await from_a_quorum(run.plan, dispatcher, "counting the labels", work)
    if missing:
        log.warning(BALANCED_WITHOUT, sites=missing)
    outcomes = (each.outcome for each in results)
    by_client = [each.counts for each in outcomes if isinstance(each, CountOutcome)]
    if len(set(map(len, by_client))) > 1:
        raise RunFailed("the clients have counted different numbers of classes")
    return [*map(sum, zip(*by_client, strict=True))]


async def _balance_the_loss(run: StoredRun, labels: list[int]) -> None:
    counts, blueprint = np.array(labels), run.plan.blueprint
    if blueprint.loss == "bce":
        no, yes = counts.reshape(-1, 2).T
        found = {"pos_weight": np.where(no * yes > 0, no / np.maximum(yes, 1), 1.0).tolist()}
    else:  # As scikit-learn has them. A class that nobody trains on keeps a weight of 1.
        shares = counts.sum() / (max(1, np.count_nonzero(counts)) * np.maximum(counts, 1))
        found = {"weight": np.where(counts > 0, shares, 1.0).tolist()}
    options = blueprint.loss_options.model_copy(update=found)
    blueprint = blueprint.model_copy(update={"loss_options": options})
    await in_thread(run.amend, run.plan.model_copy(update={"blueprint": blueprint}), {})
