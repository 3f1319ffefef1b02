"""Everything that a round changes, prepared on disk before the one transaction that adopts it."""

import math
from collections import Counter

from pydantic import JsonValue

from fedq_common.strategies import why_not_summed
from fedq_common.strategies.base import Strategy
from fedq_coordinator.aggregation.server_round import ServerRound
from fedq_coordinator.aggregation.server_step import save_new_weights
from fedq_coordinator.rounds import tasks
from fedq_coordinator.rounds.base import RoundUpdates
from fedq_coordinator.rounds.evaluation import mean_numbers, reported
from fedq_coordinator.state.plan import ClientProgress, Head, Record
from fedq_coordinator.state.store import StoredRun
from fedq_protos.job import Job


def next_head(run: StoredRun, strategy: Strategy, updates: RoundUpdates, workers: int) -> Head:
    server = ServerRound.after(run, sum(each.examples for each in updates.checked_updates))
    weights, patch = save_new_weights(run, strategy, updates.aggregate, server)
    group_size = 1
    if not why_not_summed(strategy, run.plan.job):
        clients = sum(len(each.assignments) for each in updates.checked_updates)
        seconds_per_client = sum(each.seconds for each in updates.checked_updates) / clients
        lanes = min(each.lanes for each in updates.checked_updates if each.update)
        group_size = tasks.next_group_size(run.plan, seconds_per_client, workers, lanes)
    state = server.state_to_keep()
    return Head(
        round=run.head.round + 1,
        weights=weights,
        patch=patch,
        server_state=run.blobs.save(state) if state else None,
        shared=run.blobs.save(server.shared) if server.shared else None,
        clients_per_task=group_size,
    )


def client_progress(run: StoredRun, updates: RoundUpdates) -> dict[str, ClientProgress]:
    progress = {}
    for checked in updates.checked_updates:
        for done in checked.assignments:
            new = checked.states.get(done.client)
            if new and new.spooled:
                run.blobs.adopt(new.blob, new.spooled)
            steps = done.first_step + done.steps
            progress[done.client] = ClientProgress(
                steps=steps, state=new.blob if new else done.state
            )
    return progress


def round_record(
    job: Job, number: int, updates: RoundUpdates, seconds: float, traffic: Counter[str]
) -> Record:
    if updates.privacy and updates.privacy.unit == "client":
        # All else would tell who was drawn, and the accounting relies on nobody knowing.
        return {"round": number, "seconds": round(seconds, 6), "epsilon": updates.epsilon}
    outcomes = [outcome for each in updates.checked_updates for outcome in each.outcomes]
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
    has_loss = not (job.train.fit or job.model.flower)  # Those return theirs, if they have one.
    if has_loss and (updates.privacy is None or updates.privacy.noises_metrics):
        loss = math.fsum(outcome.loss_sum / examples for outcome in outcomes)
        deviations = [outcome.loss_deviation / examples for outcome in outcomes]
        record |= reported("train", "loss", loss, deviations)
    if updates.privacy:
        record["epsilon"] = updates.epsilon
    else:
        record |= mean_numbers("train", [(each.examples, each.numbers) for each in outcomes])
    if stale := [each for each in updates.checked_updates if each.staleness is not None]:
        record["staleness"] = {each.outcomes[0].client: each.staleness for each in stale}
    left_out: list[JsonValue] = [
        {"client": client}  # A reason may quote a record.
        if updates.privacy
        else {"client": client, "tensor": why.tensor, "reason": why.reason}
        for client, why in updates.left_out.items()
    ]
    return record | {"left_out": left_out} if left_out else record
