"""Runs that test a model or predict with it. Each has its own copy of one checkpoint."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from fedq_common.concurrency import in_thread
from fedq_common.data.batches import steps_per_epoch
from fedq_common.errors import InvalidInput, RunFailed
from fedq_common.files import replacing
from fedq_common.privacy.accounting import default_delta, require_opacus
from fedq_common.tensors import load_tensors, save_tensors
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.dispatch.one_off import perform_all, while_serving
from fedq_coordinator.dispatch.waiting import require_all
from fedq_coordinator.rounds import tasks
from fedq_coordinator.rounds.aggregators import aggregator_of
from fedq_coordinator.service.scoring import scoring_of
from fedq_coordinator.state import privacy_cost
from fedq_coordinator.state.outputs import Outputs, read_history
from fedq_coordinator.state.plan import Calibration, ClientProgress, Commit, Head, Plan, Record
from fedq_coordinator.state.store import StoredRun
from fedq_protos.names import POOL, Blob
from fedq_protos.reports import PredictOutcome, Result
from fedq_protos.service import PREDICTIONS, RunInfo, StartInference
from fedq_protos.shards import AtSite, Shard
from fedq_protos.tasks import PREDICTIONS_UPLOAD, Predict


class Checkpoint(NamedTuple):
    # Sites keep personal layers under the id of the run that trained them.
    run: str
    plan: Plan
    head: Head
    clients: Mapping[str, ClientProgress]

    def blobs(self) -> set[Blob]:
        """Those that the model consists of."""
        pooled = (its for c, its in self.clients.items() if self.plan.clients[c].site == POOL)
        states = {its.state for its in pooled if its.state}
        return {self.head.weights, *self.plan.blueprint.blobs(), *states}

    def commit(self) -> Commit:
        trained = [client for client, its in self.clients.items() if its.state]
        return Commit(head=self.head, record={"clients": [*trained]}, clients=dict(self.clients))


def aimed_at(
    checkpoint: Checkpoint,
    callers: Plan,
    call: StartInference,
    shards: list[Shard],
    delta: float | None,
) -> Checkpoint:
    """The loss is the caller's, whichever trained the model. `delta` is the data's own."""
    plan, head, job = checkpoint.plan, checkpoint.head, checkpoint.plan.job
    sites = sorted({shard.site for shard in shards})
    if plan.blueprint.differs_by_client and not set(sites) <= set(plan.sites):
        raise InvalidInput("the model's personal layers are kept only where it was trained")
    scoring = scoring_of(plan.blueprint, callers, call)
    changes: dict[str, object] = {
        "train": job.train.model_copy(
            update={"batch_size": [call.batch_size], "loss": scoring.loss}
        ),
        "evaluate": scoring.evaluate,
        # One score stands for all the sites that were asked, so none may be missing.
        "round": callers.job.round.model_copy(
            update={"stall_timeout": call.stall_timeout, "min_clients": None}
        ),
    }
    secure = None
    if callers.secure and call.kind == "test" and isinstance(source := shards[0].source, AtSite):
        secure = callers.secure.model_copy(update={"name": secrets.token_hex(6)})
        changes["data"] = job.data.model_copy(update={"dataset": source.dataset})
    changes["secure_aggregation"] = secure is not None
    blueprint = scoring.blueprint
    plan = plan.model_copy(
        update={
            "job": job.model_copy(update=changes),
            "blueprint": blueprint,
            "has_accuracy": scoring.has_accuracy,
            "held_out": {"test": shards},
            "late": None,
            "secure": secure,
        }
    )
    return Checkpoint(
        checkpoint.run,
        plan.model_copy(update={"privacy": _noise(plan, call, shards, delta)}),
        Head(round=head.round, weights=head.weights),
        checkpoint.clients if blueprint.differs_by_client else {},
    )


def _noise(
    plan: Plan, call: StartInference, shards: list[Shard], delta: float | None
) -> Calibration | None:
    rows = sum(shard.rows for shard in shards)
    per_batch = call.metric_epsilon_per_batch or 0
    if not (epsilon := call.metric_epsilon or per_batch * steps_per_epoch(rows, call.batch_size)):
        return None
    if plan.blueprint.differs_by_client:
        raise InvalidInput("with personal layers, only a fit's own scores can be noised")
    require_opacus()
    return privacy_cost.for_scoring(
        plan, epsilon, delta or default_delta(rows), has_accuracy=call.metric == "accuracy"
    )


def sites_of(run: StoredRun) -> list[str]:
    openers = run.plan.secure.limits if run.plan.secure else ()
    return sorted({*openers, *(shard.site for shard in run.plan.held_out["test"])})


async def carry_out(info: RunInfo, run: StoredRun, dispatcher: Dispatcher, out: Path) -> None:
    """Leaves a history of one line, and any predictions."""
    if await in_thread(read_history, out):  # Before a crash. A second score would be unpaid for.
        return await dispatcher.leave()
    if info.kind == "test":
        record = await while_serving(
            dispatcher, aggregator_of(run, dispatcher).score(), run.head.round
        )
        if info.metric_key not in record:
            raise RunFailed(f"this model, loss and dataset have no {info.metric}")
    else:
        record = await _predict(run, dispatcher, out)
    examples = sum(shard.rows for shard in run.plan.held_out["test"])
    line: Record = {"round": run.head.round, "examples": examples, **record}
    return await in_thread(Outputs(out, run).write_history, [line])


async def _predict(run: StoredRun, dispatcher: Dispatcher, out: Path) -> Record:
    work = [
        tasks.inference_task(run, dispatcher.inbox, Predict, shard, _owner(run, shard), "predict")
        for shard in run.plan.held_out["test"]
    ]
    kept_as: dict[str, list[str]] = {}
    uploaded: list[Result] = []
    answers = await perform_all(dispatcher, work, deadline := run.plan.job.round.deadline)
    require_all(sites_of(run), [task.site for task, _ in answers], deadline)
    for task, result in answers:
        if not isinstance(done := result.outcome, PredictOutcome):
            raise RunFailed(f"site {task.site} returned no predictions")
        if done.kept_as:
            kept_as.setdefault(task.site, []).append(done.kept_as)
        else:
            uploaded.append(result)

    def gather() -> None:
        files = (dispatcher.spool.path(result, PREDICTIONS_UPLOAD) for result in uploaded)
        outputs = torch.cat([load_tensors(file)["outputs"] for file in files])
        with replacing(out / PREDICTIONS) as draft:
            save_tensors({"outputs": outputs}, draft)

    if uploaded:
        await in_thread(gather)
    return {"kept_as": {site: [*names] for site, names in kept_as.items()}}


def _owner(run: StoredRun, shard: Shard) -> str | None:
    """Whose personal layers to predict with."""
    if not run.plan.blueprint.personal:
        return None
    owners = [client for client, its in run.plan.clients.items() if its.site == shard.site]
    if len(owners) > 1:
        raise RunFailed(f"site {shard.site} has {len(owners)} clients, each with its own model")
    return owners[0]
