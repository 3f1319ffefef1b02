"""From a number of epochs to a number of rounds. No I/O."""

import math
from collections.abc import Mapping

from pydantic import ValidationError

from fedq_common.data.batches import steps_per_epoch
from fedq_common.errors import InvalidInput
from fedq_coordinator.service.catalog import ResumeSettings
from fedq_coordinator.state.plan import ClientProgress, Plan
from fedq_protos.job import Job
from fedq_protos.service import FitRequest, FitSchedule


def next_schedule(
    plan: Plan, after_round: int, clients: Mapping[str, ClientProgress], pace: FitRequest
) -> tuple[ResumeSettings, FitSchedule]:
    job = _changed(plan.job, pace)
    if after_round and (reason := plan.why_not_extended()):
        raise InvalidInput(f"a further fit cannot follow, since {reason}")
    per_epoch = max(_steps_per_epoch(plan, job).values())
    per_round = pace.steps_per_round or per_epoch * (pace.epochs_per_round or 1)
    intervals = [pace.checkpoint_steps, pace.checkpoint_epochs * per_epoch]
    epoch_limit, into_epoch = None, 0
    if len(plan.clients) == 1:
        # A lone client's rounds may end anywhere without changing what it learns.
        (progress,) = (dict(clients) | carried_over(plan, job, clients)).values()
        epochs_done, into_epoch = divmod(progress.steps, per_epoch)
        epoch_limit = epochs_done + pace.epochs
        if pace.checkpoint_steps:
            per_round = math.gcd(*intervals)
        elif pace.checkpoint_epochs:
            per_round = math.gcd(per_round, *intervals)
    else:
        _require_whole_rounds(pace, per_epoch, per_round)
    tables = job.model_dump()
    tables["rounds"] = after_round + -(-(pace.epochs * per_epoch - into_epoch) // per_round)
    by_steps = pace.steps_per_round or per_round % per_epoch
    tables["train"] |= {
        "steps": per_round if by_steps else None,
        "epochs": None if by_steps else per_round // per_epoch,
    }
    leg = FitSchedule(
        after_round=after_round,
        epochs=pace.epochs,
        steps_per_epoch=per_epoch,
        steps_per_round=per_round,
        steps_into_epoch=into_epoch,
        checkpoint_intervals=[steps // per_round for steps in intervals if steps],
    )
    return ResumeSettings(job=Job.model_validate(tables), epoch_limit=epoch_limit), leg


def carried_over(
    plan: Plan, job: Job, clients: Mapping[str, ClientProgress]
) -> dict[str, ClientProgress]:
    """A step counter marks a place in the data, so a new batch size moves it to the next epoch."""
    before, after = _steps_per_epoch(plan, plan.job), _steps_per_epoch(plan, job)
    return {
        client: its.model_copy(update={"steps": -(-its.steps // before[client]) * after[client]})
        for client, its in clients.items()
        if before[client] != after[client]
    }


def is_checkpoint_due(leg: FitSchedule | None, last_round: int, number: int) -> bool:
    if leg is None or not leg.checkpoint_intervals:
        return False
    done = number - leg.after_round
    return number == last_round or any(done % each == 0 for each in leg.checkpoint_intervals)


def _changed(job: Job, pace: FitRequest) -> Job:
    tables = job.model_dump()
    tables["privacy"] = pace.privacy and pace.privacy.model_dump()
    if pace.batch_size:
        tables["train"]["batch_size"] = pace.batch_size
    if pace.lr is not None:
        tables["train"]["optimizer"]["lr"] = pace.lr
    if pace.stall_timeout:
        tables["round"]["stall_timeout"] = pace.stall_timeout
    try:
        return Job.model_validate(tables)
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidInput(": ".join([*map(str, first["loc"][-1:]), first["msg"]])) from error


def _steps_per_epoch(plan: Plan, job: Job) -> dict[str, int]:
    sizes = job.train.batch_size * (len(plan.clients) // len(job.train.batch_size))
    pairs = zip(plan.clients.items(), sizes, strict=True)
    return {client: steps_per_epoch(shard.rows, size) for (client, shard), size in pairs}


def _require_whole_rounds(pace: FitRequest, per_epoch: int, per_round: int) -> None:
    """Several clients have a common model only between rounds."""
    if pace.epochs % (pace.epochs_per_round or 1):
        raise InvalidInput(
            f"nb_epochs is {pace.epochs}, but must be a multiple of the "
            f"{pace.epochs_per_round} epochs in a round"
        )
    asked = {
        "per_n_steps_checkpoint": pace.checkpoint_steps,
        "per_n_epochs_checkpoint": pace.checkpoint_epochs * per_epoch,
    }
    for name, steps in asked.items():
        if steps % per_round:
            raise InvalidInput(
                f"{name} asks for a checkpoint every {steps} steps, but the clients' models are "
                f'merged only every {per_round}; set a round\'s length with train={{"steps": n}}'
            )
