"""Everything that a round changes, prepared on disk before the one transaction that adopts it."""

import math
from collections import Counter

from pydantic import JsonValue

from fedq_common.errors import RunFailed
from fedq_common.strategies.base import Strategy
from fedq_common.tensors import TensorFile
from fedq_coordinator import tasks
from fedq_coordinator.aggregate import combine
from fedq_coordinator.plan import ClientProgress, Head, Record
from fedq_coordinator.rounds import Harvest
from fedq_coordinator.store import StoredRun


def next_head(run: StoredRun, strategy: Strategy, harvest: Harvest, workers: int) -> Head:
    number = run.head.round + 1
    combined = combine(strategy, harvest.contributions)
    specs = TensorFile(run.blobs.path(run.head.weights)).specs
    weights = {name: combined[name].to(spec.dtype) for name, spec in specs.items()}
    for name in run.plan.parameters:
        if not weights[name].isfinite().all():
            raise RunFailed(f"round {number} failed: tensor {name!r} overflowed as it was merged")
    clients = sum(len(each.assignments) for each in harvest.contributions)
    seconds_per_client = sum(each.seconds for each in harvest.contributions) / clients
    return Head(
        round=number,
        weights=run.blobs.save(weights),
        clients_per_task=tasks.next_group_size(run.plan, seconds_per_client, workers),
    )


def client_progress(run: StoredRun, harvest: Harvest) -> dict[str, ClientProgress]:
    progress = {}
    for contribution in harvest.contributions:
        for done in contribution.assignments:
            state = contribution.states.get(done.client)
            progress[done.client] = ClientProgress(
                steps=done.first_step + done.steps,
                state=run.blobs.copy_in(state) if state else done.state,
            )
    return progress


def round_record(number: int, harvest: Harvest, seconds: float, traffic: Counter[str]) -> Record:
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
        "train_loss": math.fsum(outcome.loss_sum for outcome in outcomes) / examples,
    }
    left_out: list[JsonValue] = [
        {"client": client, "tensor": why.tensor, "reason": why.reason}
        for client, why in harvest.left_out.items()
    ]
    return record | {"left_out": left_out} if left_out else record
