"""A run's price in privacy: the noise that meets its target, and the charges that follow."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fedq_common.privacy import accounting
from fedq_common.privacy.accounting import noise_for, sampling_rate
from fedq_coordinator.state.plan import Calibration, Past, Plan, Record
from fedq_coordinator.state.store import StoredRun
from fedq_protos.canonical import canonical_json
from fedq_protos.names import POOL
from fedq_protos.privacy import Charge, PlannedRelease, ScoreNoise
from fedq_protos.shards import AtSite, Shard


class _Amount(NamedTuple):
    """Work under the plan's present calibration."""

    rounds: int
    # By client: its steps, and the rounds in which it is counted.
    steps: Mapping[str, int]
    counted: Mapping[str, int]


def calibrated(plan: Plan, past: Past | None = None, *, unscored: int = 0) -> Plan:
    """With the noise for the rest of the run. Call it last: it counts the rounds and steps.

    The past's `unscored` rounds will be scored with the new noise, and are paid for at that.
    """
    job, wanted, past = plan.job, plan.job.privacy, past or Past()
    if wanted is None:
        return plan.model_copy(update={"privacy": None})
    rounds, has_accuracy = job.rounds - past.round, plan.has_accuracy
    accounting.require_opacus()
    if wanted.unit == "client":
        units, shapes = len(plan.clients), {"": (job.round.fraction, rounds)}
    else:
        units = sum(shard.rows for shard in plan.clients.values())
        shapes = {
            client: (sampling_rate(plan.batch_size(client), plan.clients[client].rows), steps)
            for client, steps in _most_steps(plan, past).items()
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
        releases = rounds + (rounds + unscored) * scorings * (1 + has_accuracy)
        metric_noise = noise_for(target, delta, 1, releases, accountant)
        scores = ScoreNoise(noise=metric_noise, accuracy=has_accuracy)
    calibration = Calibration(
        delta=delta,
        accountant=accountant,
        rounds=job.rounds if wanted.has_target else None,
        central_noise=noise.pop("", None),
        noise=noise,
        scores=scores,
        past=past,
    )
    plan = plan.model_copy(update={"privacy": calibration})
    if not (scores and unscored):
        return plan
    past = _past_with(plan, past, _Amount(unscored, Counter(), Counter()))
    return plan.model_copy(update={"privacy": calibration.model_copy(update={"past": past})})


def for_scoring(plan: Plan, epsilon: float, delta: float, *, has_accuracy: bool) -> Calibration:
    """For a plan that only scores its held-out data, once, at a cost of `epsilon`."""
    noise = ScoreNoise(noise=noise_for(epsilon, delta, 1, 1 + has_accuracy), accuracy=has_accuracy)
    past = Past(round=plan.job.rounds - 1)
    return Calibration(
        delta=delta,
        accountant="prv",
        rounds=None,
        noise={},
        central_noise=None,
        scores=noise,
        past=past,
    )


def cost_of(plan: Plan) -> list[Charge]:
    """The most that the run can cost: what a ledger reserves."""
    return _charges(plan, _at_most(plan))


def cost_so_far(run: StoredRun, next_round: Mapping[str, int] | None = None) -> list[Charge]:
    """Of the committed rounds and their scores, and of one more with these steps by client."""
    return _charges(run.plan, _so_far(run, next_round))


def past_of(run: StoredRun, steps: Mapping[str, int]) -> Past:
    """For a run that goes on under a new calibration, from these step counters."""
    return _past_with(run.plan, Past(round=run.head.round, steps=dict(steps)), _so_far(run, None))


def cost_of_steps(plan: Plan, steps: Mapping[str, int]) -> list[Charge]:
    """Of these steps by client, and nothing else."""
    return _charges(plan, _Amount(0, steps, Counter()))[len(_past(plan).charges) :]


def epsilon_of(plan: Plan, charges: list[Charge]) -> float:
    assert plan.privacy
    return accounting.epsilon(charges, plan.privacy.delta, plan.privacy.accountant)


def planned_at(plan: Plan, site: str) -> list[PlannedRelease]:
    """The run's releases in a private site's own terms. The site works out what they cost."""
    return [] if site == POOL or not plan.privacy else _planned(plan, site, _at_most(plan))


def _past(plan: Plan) -> Past:
    return plan.privacy.past if plan.privacy else Past()


def _past_with(plan: Plan, past: Past, amount: _Amount) -> Past:
    """With the releases of the plan's own past, and those of `amount`."""
    planned = {site: _planned(plan, site, amount) for site in plan.job.data.sites}
    return past.model_copy(update={"charges": _charges(plan, amount), "planned": planned})


def _at_most(plan: Plan) -> _Amount:
    rounds = plan.job.rounds - _past(plan).round
    return _Amount(rounds, _most_steps(plan, _past(plan)), dict.fromkeys(plan.clients, rounds))


def _so_far(run: StoredRun, next_round: Mapping[str, int] | None) -> _Amount:
    past = _past(run.plan)
    steps = Counter({c: its.steps - past.steps.get(c, 0) for c, its in run.clients.items()})
    counted = Counter(c for record in run.history[past.round :] for c in _clients_in(record))
    steps.update(next_round)
    counted.update(list(next_round or []))
    return _Amount(run.head.round - past.round + (next_round is not None), steps, counted)


def _planned(plan: Plan, site: str, amount: _Amount) -> list[PlannedRelease]:
    """By the site's own splits: a test scores `train` where there is no `test`."""
    return _past(plan).planned.get(site, []) + [
        each.model_copy(update={"split": shard.source.split, "part": shard.source.part})
        for shard, each in _releases(plan, amount)
        if isinstance(shard.source, AtSite) and shard.site == site
    ]


def _charges(plan: Plan, amount: _Amount) -> list[Charge]:
    earlier, rate = _past(plan).charges, plan.job.round.fraction
    if plan.privacy and (noise := plan.privacy.central_noise):
        return [*earlier, Charge(split="clients", noise=noise, rate=rate, steps=amount.rounds)]
    shards = " ".join(map(canonical_json, plan.clients.values()))
    division = hashlib.sha256(shards.encode()).hexdigest()[:16]
    return earlier + [
        Charge(
            split=each.split,
            division=division,
            part=each.part,
            noise=each.noise,
            rate=sampling_rate(each.batch_size, shard.rows),
            steps=each.steps,
        )
        for shard, each in _releases(plan, amount)
    ]


def _releases(plan: Plan, amount: _Amount) -> Iterator[tuple[Shard, PlannedRelease]]:
    if plan.privacy is None:
        return
    scores, (rounds, steps, counted) = plan.privacy.scores, amount
    for part, (client, noise) in enumerate(plan.privacy.noise.items()):
        shard, size = plan.clients[client], plan.batch_size(client)
        own = PlannedRelease(
            split="train", part=part, noise=noise, batch_size=size, steps=steps[client]
        )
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
                    PlannedRelease(
                        split=split, part=part, noise=scores.noise, batch_size=None, steps=count
                    ),
                )


def _most_steps(plan: Plan, past: Past) -> dict[str, int]:
    """Were each client sampled in every round."""
    rounds = plan.job.rounds - past.round
    most = {client: rounds * plan.steps_per_round(client) for client in plan.clients}
    if (limit := plan.epoch_limit) is None:
        return most
    return {
        client: min(steps, limit * plan.steps_per_epoch(client) - past.steps.get(client, 0))
        for client, steps in most.items()
    }


def _scorings(plan: Plan, held_out: Shard) -> int:
    """In one round. With personal layers, each client's model is scored."""
    if not plan.blueprint.differs_by_client:
        return 1
    if held_out.site == POOL:
        return plan.job.clients_per_round
    return sum(shard.site == held_out.site for shard in plan.clients.values())


def _clients_in(record: Record) -> list[str]:
    clients = record.get("clients")
    return list(map(str, clients)) if isinstance(clients, list) else []
