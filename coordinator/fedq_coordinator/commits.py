"""Everything that a round changes, prepared on disk before the one transaction that adopts it."""

import math
from collections import Counter
from pathlib import Path

from pydantic import JsonValue

from fedq_common.errors import RunFailed, users_traceback
from fedq_common.patches import make_patch
from fedq_common.strategies import why_not_summed
from fedq_common.strategies.base import Server, Strategy
from fedq_common.tensors import Spec, TensorFile, Tensors, mismatches
from fedq_coordinator import central, tasks
from fedq_coordinator.aggregate import combine
from fedq_coordinator.evaluation import reported
from fedq_coordinator.plan import ClientProgress, Head, Record
from fedq_coordinator.rounds import Harvest
from fedq_coordinator.server import ServerRound
from fedq_coordinator.store import StoredRun
from fedq_protos.tasks import Patch


def next_head(run: StoredRun, strategy: Strategy, harvest: Harvest, workers: int) -> Head:
    server = ServerRound(run, sum(each.examples for each in harvest.contributions))
    weights = _new_weights(run, strategy, harvest, server)
    patch = None
    if server.change_to_send is not None:
        blob = run.blobs.save(make_patch(server.change_to_send, weights))
        patch = Patch(base=run.head.weights, blob=blob)
    group_size = 1
    if not why_not_summed(strategy, run.plan.job):
        clients = sum(len(each.assignments) for each in harvest.contributions)
        seconds_per_client = sum(each.seconds for each in harvest.contributions) / clients
        group_size = tasks.next_group_size(run.plan, seconds_per_client, workers)
    state = server.state_to_keep()
    return Head(
        round=run.head.round + 1,
        weights=run.blobs.save(weights),
        patch=patch,
        server_state=run.blobs.save(state) if state else None,
        shared=run.blobs.save(server.shared) if server.shared else None,
        clients_per_task=group_size,
    )


def _new_weights(run: StoredRun, strategy: Strategy, harvest: Harvest, server: Server) -> Tensors:
    specs, parameters = TensorFile(run.blobs.path(run.head.weights)).specs, run.plan.parameters
    buffers, failed = specs.keys() - parameters, f"round {run.head.round + 1} failed"
    try:
        if run.plan.job.protects == "client":
            combined = central.noised_mean(run, strategy, harvest.contributions)
        else:
            combined = combine(strategy, harvest.contributions, buffers)
        merged = {name: combined.pop(name) for name in buffers}
        stepped = strategy.server_update(server, combined)
        found = {k: Spec(specs.get(k, v).dtype, tuple(v.shape)) for k, v in stepped.items()}
    except OSError:
        raise
    except Exception as error:
        raise RunFailed(f"{failed} in the strategy:\n{users_traceback(error).rstrip()}") from error
    for problem in mismatches({name: specs[name] for name in parameters}, found).values():
        raise RunFailed(f"{failed}: in the strategy's new weights, {problem}")
    weights = {name: value.to(specs[name].dtype) for name, value in (stepped | merged).items()}
    for name in parameters:
        if not weights[name].isfinite().all():
            raise RunFailed(f"{failed}: tensor {name!r} overflowed as it was merged")
    return weights


def client_progress(run: StoredRun, harvest: Harvest) -> dict[str, ClientProgress]:
    progress = {}
    for contribution in harvest.contributions:
        for done in contribution.assignments:
            state = contribution.states.get(done.client, done.state)
            progress[done.client] = ClientProgress(
                steps=done.first_step + done.steps,
                state=run.blobs.copy_in(state) if isinstance(state, Path) else state,
            )
    return progress


def round_record(number: int, harvest: Harvest, seconds: float, traffic: Counter[str]) -> Record:
    if harvest.privacy and harvest.privacy.unit == "client":
        # All else would tell who was drawn, and the accounting relies on nobody knowing.
        return {"round": number, "seconds": round(seconds, 6), "epsilon": harvest.epsilon}
    outcomes = [outcome for each in harvest.contributions for outcome in each.outcomes]
    examples = sum(outcome.examples for outcome in outcomes)
    record: Record = {
        "round": number,
        "clients": [outcome.client for outcome in outcomes],
        "seconds": round(seconds, 6),
        "bytes_up": 0,
        "bytes_down": 0,
        **traffic,
        "examples": examples,
    }
    if harvest.privacy is None or harvest.privacy.noises_metrics:
        loss = math.fsum(outcome.loss_sum / examples for outcome in outcomes)
        deviations = [outcome.loss_deviation / examples for outcome in outcomes]
        record |= reported("train", "loss", loss, deviations)
    if harvest.privacy:
        record["epsilon"] = harvest.epsilon
    if stale := [each for each in harvest.contributions if each.staleness is not None]:
        record["staleness"] = {each.outcomes[0].client: each.staleness for each in stale}
    left_out: list[JsonValue] = [
        {"client": client}  # A reason may quote a record.
        if harvest.privacy
        else {"client": client, "tensor": why.tensor, "reason": why.reason}
        for client, why in harvest.left_out.items()
    ]
    return record | {"left_out": left_out} if left_out else record
