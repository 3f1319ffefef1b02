"""A run's price in privacy: the noise that meets its target, and the charges that follow."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping

from fedq_common.privacy import accounting
from fedq_common.privacy.accounting import noise_for, sampling_rate
from fedq_coordinator.plan import Calibration, Plan, Record
from fedq_coordinator.store import StoredRun
from fedq_protos.names import POOL
from fedq_protos.privacy import Charge, Planned, ScoreNoise
from fedq_protos.shards import AtSite, Shard


def calibrated(plan: Plan, *, has_accuracy: bool) -> Plan:
    """With the noise for the whole run. Call it last: it counts the plan's rounds and steps."""
    job, wanted = plan.job, plan.job.privacy
    if wanted is None:
        return plan
    accounting.require_opacus()
    if wanted.unit == "client":
        units, shapes = len(plan.clients), {"": (job.round.fraction, job.rounds)}
    else:
        units = sum(shard.rows for shard in plan.clients.values())
        shapes = {
            client: (sampling_rate(plan.batch_size(client), plan.clients[client].rows), steps)
            for client, steps in _most_steps(plan, job.rounds).items()
            if steps
        }
    delta = wanted.delta or accounting.default_delta(units)
    is_varied = len(set(shapes.values())) > accounting.MAX_PRV_HISTORIES
    accountant = "rdp" if is_varied else wanted.accountant
    noise = {
        client: wanted.noise_multiplier or noise_for(wanted.epsilon, delta, *shape, accountant)
        for client, shape in shapes.items()
    }
    scores = None
    if wanted.noises_metrics:
        batches = max(steps for _, steps in shapes.values())
        target = wanted.metric_epsilon or (wanted.metric_epsilon_per_batch or 0) * batches
        scorings = sum(max(_scorings(plan, s) for s in each) for each in plan.held_out.values())
        releases = job.rounds * (1 + scorings * (1 + has_accuracy))
        metric_noise = noise_for(target, delta, 1, releases, accountant)
        scores = ScoreNoise(noise=metric_noise, accuracy=has_accuracy)
    calibration = Calibration(
        delta=delta,
        accountant=accountant,
        rounds=job.rounds if wanted.has_target else None,
        central_noise=noise.pop("", None),
        noise=noise,
        scores=scores,
    )
    return plan.model_copy(update={"privacy": calibration})


def cost_of(plan: Plan, rounds: int | None = None) -> list[Charge]:
    """The most that the run can cost, or its first `rounds`: what a ledger reserves."""
    rounds = plan.job.rounds if rounds is None else rounds
    return _charges(plan, rounds, _most_steps(plan, rounds), dict.fromkeys(plan.clients, rounds))


def cost_of_scoring(privacy: ScoreNoise) -> list[Charge]:
    """Of scoring each record of a dataset once."""
    return [Charge(split="test", noise=privacy.noise, rate=1, steps=privacy.releases)]


def score_noise(metric_epsilon: float, delta: float, *, has_accuracy: bool) -> ScoreNoise:
    """For one evaluation that costs `metric_epsilon`."""
    noise = noise_for(metric_epsilon, delta, 1, 1 + has_accuracy)
    return ScoreNoise(noise=noise, accuracy=has_accuracy)


def cost_so_far(run: StoredRun, next_round: Mapping[str, int] | None = None) -> list[Charge]:
    """Of the committed rounds and their scores, and of one more with these steps by client."""
    steps = Counter({client: progress.steps for client, progress in run.clients.items()})
    counted = Counter(client for record in run.history for client in _clients_in(record))
    steps.update(next_round)
    counted.update(list(next_round or []))
    return _charges(run.plan, run.head.round + (next_round is not None), steps, counted)


def epsilon_of(plan: Plan, charges: list[Charge]) -> float:
    assert plan.privacy
    return accounting.epsilon(charges, plan.privacy.delta, plan.privacy.accountant)


def planned_at(plan: Plan, site: str) -> list[Planned]:
    """The run's releases in a private site's own terms. The site works out what they cost."""
    if site == POOL or not plan.privacy:
        return []
    rounds = plan.job.rounds
    steps, counted = _most_steps(plan, rounds), dict.fromkeys(plan.clients, rounds)
    return [
        each.model_copy(update={"part": shard.source.part})
        for shard, each in _releases(plan, rounds, steps, counted)
        if isinstance(shard.source, AtSite) and shard.site == site
    ]


def _charges(
    plan: Plan, rounds: int, steps: Mapping[str, int], counted: Mapping[str, int]
) -> list[Charge]:
    if plan.privacy and (noise := plan.privacy.central_noise):
        return [Charge(split="clients", noise=noise, rate=plan.job.round.fraction, steps=rounds)]
    shards = " ".join(shard.model_dump_json() for shard in plan.clients.values())
    division = hashlib.sha256(shards.encode()).hexdigest()[:16]
    return [
        Charge(
            split=each.split,
            division=division,
            part=each.part,
            noise=each.noise,
            rate=sampling_rate(each.batch_size, shard.rows),
            steps=each.steps,
        )
        for shard, each in _releases(plan, rounds, steps, counted)
    ]


def _releases(
    plan: Plan, rounds: int, steps: Mapping[str, int], counted: Mapping[str, int]
) -> Iterator[tuple[Shard, Planned]]:
    if plan.privacy is None:
        return
    scores = plan.privacy.scores
    for part, (client, noise) in enumerate(plan.privacy.noise.items()):
        shard, size = plan.clients[client], plan.batch_size(client)
        own = Planned(split="train", part=part, noise=noise, batch_size=size, steps=steps[client])
        yield shard, own
        if scores:
            loss = {"noise": scores.noise, "batch_size": None, "steps": counted[client]}
            yield shard, own.model_copy(update=loss)
    for split, shards in plan.held_out.items():
        for part, shard in enumerate(shards):
            if scores:
                count = rounds * _scorings(plan, shard) * scores.releases
                yield (
                    shard,
                    Planned(
                        split=split, part=part, noise=scores.noise, batch_size=None, steps=count
                    ),
                )


def _most_steps(plan: Plan, rounds: int) -> dict[str, int]:
    """Were each client sampled in every round."""
    most = {client: rounds * plan.steps_per_round(client) for client in plan.clients}
    if (limit := plan.epoch_limit) is None:
        return most
    return {client: min(most[client], limit * plan.steps_per_epoch(client)) for client in most}


def _scorings(plan: Plan, held_out: Shard) -> int:
    """In one round. With personal layers, each client's model is scored."""
    if not plan.blueprint.personal:
        return 1
    if held_out.site == POOL:
        return plan.job.clients_per_round
    return sum(shard.site == held_out.site for shard in plan.clients.values())


def _clients_in(record: Record) -> list[str]:
    clients = record.get("clients")
    return list(map(str, clients)) if isinstance(clients, list) else []
