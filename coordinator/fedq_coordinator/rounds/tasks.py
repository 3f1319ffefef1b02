"""Making a round's tasks, from nothing but the last commit."""

import hashlib

import torch

from fedq_common.errors import RunFailed
from fedq_common.privacy.randomness import poisson_sample
from fedq_common.seeds import derive_seed
from fedq_coordinator.state import privacy_cost
from fedq_coordinator.state.plan import Plan
from fedq_coordinator.state.store import StoredRun
from fedq_protos.abilities import abilities_for
from fedq_protos.canonical import canonical_json
from fedq_protos.names import POOL
from fedq_protos.privacy import StepNoise
from fedq_protos.secure import Masking, Slot
from fedq_protos.shards import Shard
from fedq_protos.tasks import (
    Assignment,
    CountLabels,
    Evaluate,
    Initialize,
    Predict,
    Task,
    Train,
    Work,
)

# Groups exist to spread the cost of a task. A longer one would only idle workers that join.
_GROUP_SECONDS = 1.0
_MAX_GROUP = 256


def draw_clients(run: StoredRun) -> list[str]:
    """Everyone, in the random order in which the next round picks from them."""
    seed, everyone = derive_seed(run.plan.job.seed, "sample", run.head.round + 1), list(run.clients)
    order = torch.randperm(len(everyone), generator=torch.Generator().manual_seed(seed))
    return [everyone[index] for index in order.tolist()]


def sample_clients(run: StoredRun) -> list[str]:
    if run.plan.job.protects == "client":
        everyone, rate = list(run.clients), run.plan.job.round.fraction
        return [everyone[i] for i in poisson_sample(len(everyone), rate, run.head.sampling_key)]
    drawn = set(draw_clients(run)[: run.plan.job.clients_per_round])
    return [client for client in run.clients if client in drawn]


def require_calibration(run: StoredRun) -> None:
    """For the round after the last commit."""
    privacy = run.plan.privacy
    if run.plan.job.privacy and not privacy:
        raise RunFailed("the job has [privacy], but its plan has no noise")
    if privacy and privacy.rounds and run.head.round >= privacy.rounds:
        raise RunFailed(f"the privacy target was spent on {privacy.rounds} rounds; start a new run")


def _step_noise(plan: Plan, client: str) -> StepNoise | None:
    if not (plan.job.privacy and plan.privacy and client in plan.privacy.noise):
        return None
    return StepNoise(
        noise=plan.privacy.noise[client],
        max_grad_norm=plan.job.privacy.max_grad_norm,
        loss_noise=plan.privacy.scores.noise if plan.privacy.scores else None,
    )


def groups(assignments: list[Assignment], size: int) -> list[list[Assignment]]:
    """Aligned subtrees of the pairwise sum, since `size` is a power of two."""
    cut = [assignments[start : start + size] for start in range(0, len(assignments), size)]
    # An empty client has no leaf. Going singly keeps that case out of every partial sum.
    return [
        part
        for group in cut
        for part in ([group] if all(each.steps for each in group) else [[each] for each in group])
    ]


def next_group_size(plan: Plan, seconds_per_client: float, workers: int, lanes: int) -> int:
    settings = plan.job.round
    if settings.clients_per_task or settings.deadline:
        # Under a deadline, one slow client must not take the rest of a group out of the round.
        return settings.clients_per_task or 1
    quick_enough = _GROUP_SECONDS / max(seconds_per_client, _GROUP_SECONDS / _MAX_GROUP)
    # One worker can take it all; several need spare tasks to finish at about the same time.
    fair_share = plan.job.clients_per_round / (2 * workers) if workers > 1 else _MAX_GROUP
    # Clients on a GPU's lanes take about the time of one, so only an idle worker is worse.
    side_by_side = min(lanes, plan.job.clients_per_round // max(1, workers), _MAX_GROUP)
    return 1 << (max(1, side_by_side, int(min(quick_enough, fair_share))).bit_length() - 1)


def training_task(run: StoredRun, inbox: str, clients: list[Assignment], round_number: int) -> Task:
    job = run.plan.job
    lr, *group_lrs = job.rates(round_number)
    work = Train(
        clients=clients,
        strategy=job.strategy,
        optimizer=job.train.named_optimizer,
        lr=lr,
        group_lrs=group_lrs,
        schedule=job.train.schedule if job.train.schedule.unit == "step" else None,
        options=job.train.step_options,
        shuffle=job.train.shuffle,
        keep_optimizer_state=job.keeps_optimizer_state,
        compression=job.resolved_compression,
        shared=run.head.shared,
        privacy=_step_noise(run.plan, clients[0].client),
    )
    return _task(run, inbox, round_number, work, "train")


def inference_task(
    run: StoredRun,
    inbox: str,
    kind: type[Evaluate | Predict | CountLabels | Initialize],
    shard: Shard,
    client: str | None,
    label: str,
    **fields: object,
) -> Task:
    """With the last commit's weights, and the personal layers of `client`."""
    work = kind(
        shard=shard,
        batch_size=run.plan.job.scoring_batch_size,
        client=client,
        state=run.clients[client].state if client else None,
    )
    return _task(run, inbox, run.head.round, work.model_copy(update=fields), label)


def round_of(task_id: str) -> int:
    return int(task_id.split("-")[1])


def _task(run: StoredRun, inbox: str, number: int, work: Work, label: str) -> Task:
    job = run.plan.job
    # Named by its inputs, so a result can never answer any task but the one it was made for.
    inputs = f"{run.id} {canonical_json(work)}"
    optional = {
        "compression": job.compression,
        "personal": job.personal,
        "shared": run.head.shared,
        "privacy": work.releases(),
        "data.tables": run.plan.layout.changes_cells and work.shards()[0].site != POOL,
    }
    site = work.shards()[0].site
    return Task(
        id=f"{label}-{number}-{hashlib.sha256(inputs.encode()).hexdigest()[:12]}",
        inbox=inbox,
        site=site,
        run=run.id,
        round=number,
        needs=[
            work.kind,
            *(ability for ability, used in optional.items() if used),
            *run.plan.blueprint.needs(),
            *abilities_for(job),
        ],
        seed=job.seed,
        threads=job.train.threads,
        stall_timeout=job.round.stall_timeout,
        blueprint=run.plan.blueprint,
        weights=run.head.weights,
        patch=run.head.patch,
        work=work,
        is_limited=run.plan.is_limited,
        is_secret=isinstance(work, Train) and job.protects == "client",
        planned=privacy_cost.planned_at(run.plan, site),
        masking=_masking(run, number, work, label),
    )


def _masking(run: StoredRun, number: int, work: Work, label: str) -> Masking | None:
    plan = run.plan
    if not plan.secure or isinstance(work, Predict | Initialize):
        return None
    purpose = "statistics" if isinstance(work, CountLabels) else label
    slot = Slot(run=plan.secure.name or run.id, round=number, purpose=purpose)
    if not isinstance(work, Train):
        return Masking(slot=slot)
    clip = (
        plan.job.privacy.max_grad_norm
        if plan.job.privacy and plan.job.protects == "client"
        else None
    )
    return Masking(slot=slot, parameters=plan.parameters, clip=clip)
