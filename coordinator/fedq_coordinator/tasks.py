"""Making a round's tasks, from nothing but the last commit."""

import hashlib

import torch

from fedq_common.batches import steps_per_epoch
from fedq_common.seeds import derive_seed
from fedq_coordinator.plan import Plan
from fedq_coordinator.store import StoredRun
from fedq_protos.shards import Shard
from fedq_protos.tasks import Assignment, Evaluate, Predict, Task, Train, Work

# Groups exist to spread the cost of a task. A longer one would only idle workers that join.
_GROUP_SECONDS = 1.0
_MAX_GROUP = 256


def draw_clients(run: StoredRun) -> list[str]:
    """Everyone, in the random order in which the next round picks from them."""
    seed, everyone = derive_seed(run.plan.job.seed, "sample", run.head.round + 1), list(run.clients)
    order = torch.randperm(len(everyone), generator=torch.Generator().manual_seed(seed))
    return [everyone[index] for index in order.tolist()]


def sample_clients(run: StoredRun) -> list[str]:
    drawn = set(draw_clients(run)[: run.plan.job.clients_per_round])
    return [client for client in run.clients if client in drawn]


def assign(run: StoredRun, clients: list[str]) -> list[Assignment]:
    train, everyone = run.plan.job.train, run.plan.clients
    sizes = train.batch_size * (len(everyone) // len(train.batch_size))
    batch_sizes = dict(zip(everyone, sizes, strict=True))

    def steps(client: str) -> int:
        per_epoch = steps_per_epoch(everyone[client].rows, batch_sizes[client])
        wanted = per_epoch and (train.steps or per_epoch * (train.epochs or 1))
        if (limit := run.plan.epoch_limit) is None:
            return wanted
        return max(0, min(wanted, limit * per_epoch - run.clients[client].steps))

    return [
        Assignment(
            client=client,
            position=position,
            shard=everyone[client],
            batch_size=batch_sizes[client],
            first_step=run.clients[client].steps,
            steps=steps(client),
            state=run.clients[client].state,
        )
        for position, client in enumerate(clients)
    ]


def groups(assignments: list[Assignment], size: int) -> list[list[Assignment]]:
    """Aligned subtrees of the fold, since `size` is a power of two."""
    cut = [assignments[start : start + size] for start in range(0, len(assignments), size)]
    # An empty client has no leaf. Going singly keeps that case out of every partial sum.
    return [
        part
        for group in cut
        for part in ([group] if all(each.steps for each in group) else [[each] for each in group])
    ]


def next_group_size(plan: Plan, seconds_per_client: float, workers: int) -> int:
    settings = plan.job.round
    if settings.clients_per_task or settings.deadline:
        # Under a deadline, one slow client must not take the rest of a group out of the round.
        return settings.clients_per_task or 1
    quick_enough = _GROUP_SECONDS / max(seconds_per_client, _GROUP_SECONDS / _MAX_GROUP)
    # One worker can take it all; several need spare tasks to finish at about the same time.
    fair_share = plan.job.clients_per_round / (2 * workers) if workers > 1 else _MAX_GROUP
    return 1 << (max(1, int(min(quick_enough, fair_share))).bit_length() - 1)


def training_task(run: StoredRun, inbox: str, clients: list[Assignment], round_number: int) -> Task:
    job = run.plan.job
    work = Train(
        clients=clients,
        strategy=job.strategy,
        optimizer=job.train.named_optimizer,
        lr=job.lr(round_number),
        shuffle=job.train.shuffle,
        keep_optimizer_state=job.keeps_optimizer_state,
        compression=job.compression.resolved() if job.compression else None,
        shared=run.head.shared,
    )
    return _task(run, inbox, round_number, work, "train")


def inference_task(
    run: StoredRun,
    inbox: str,
    kind: type[Evaluate | Predict],
    shard: Shard,
    client: str | None,
    label: str,
) -> Task:
    """With the last commit's weights, and the personal layers of `client`."""
    work = kind(
        shard=shard,
        batch_size=max(run.plan.job.train.batch_size),
        client=client,
        state=run.clients[client].state if client else None,
    )
    return _task(run, inbox, run.head.round, work, label)


def round_of(task_id: str) -> int:
    return int(task_id.split("-")[1])


def _task(run: StoredRun, inbox: str, number: int, work: Work, label: str) -> Task:
    job = run.plan.job
    # Named by its inputs, so a result can never answer any task but the one it was made for.
    inputs = f"{run.id} {work.model_dump_json()}"
    optional = {"compression": job.compression, "personal": job.personal, "shared": run.head.shared}
    return Task(
        id=f"{label}-{number}-{hashlib.sha256(inputs.encode()).hexdigest()[:12]}",
        inbox=inbox,
        site=work.shards()[0].site,
        run=run.id,
        round=number,
        needs=[work.kind, *(ability for ability, used in optional.items() if used)],
        seed=job.seed,
        threads=job.train.threads,
        stall_timeout=job.round.stall_timeout,
        blueprint=run.plan.blueprint,
        weights=run.head.weights,
        patch=run.head.patch,
        work=work,
    )
