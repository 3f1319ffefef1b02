"""Scoring the last commit on held-out data, by tasks on workers."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from pydantic import JsonValue

from fedq_common.concurrency import in_thread
from fedq_common.errors import InvalidInput, RunFailed
from fedq_common.metrics import value_of
from fedq_common.metrics.base import Unfit
from fedq_common.metrics.tally import own_statistic
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.rounds import tasks
from fedq_coordinator.rounds.attendance import from_a_quorum, from_any_site
from fedq_coordinator.state.plan import MISSING_SITES, Plan, Record
from fedq_coordinator.state.store import StoredRun
from fedq_protos.metrics import is_figure_name
from fedq_protos.names import POOL
from fedq_protos.privacy import MAX_LOSS
from fedq_protos.reports import EvaluateOutcome, Failed
from fedq_protos.shards import Shard
from fedq_protos.tasks import Evaluate, Task, Totals


class Score(NamedTuple):
    split: str
    shard: Shard
    # Less than 1 where several clients' models have each scored the whole shard.
    share: float
    scored: EvaluateOutcome

    @property
    def examples(self) -> int:
        return self.shard.rows if self.scored.examples is None else self.scored.examples

    @property
    def weight(self) -> float:
        return self.share * self.examples

    def has(self, metric: str) -> bool:
        return self.scored.has_loss if metric == "loss" else self.scored.accuracy is not None


def is_due(run: StoredRun) -> bool:
    number, job = run.head.round, run.plan.job
    return number % job.evaluate.every == 0 or number == job.rounds


async def score(run: StoredRun, dispatcher: Dispatcher) -> Record:
    """Each split's metrics over all its holders, and those of each private site and each owner."""
    work = [
        (shard.site, _score(run, dispatcher, split, shard, client, share))
        for split, shards in run.plan.held_out.items()
        for shard in shards
        for client, share in models_to_score(run, shard).items()
    ]
    what = f"the scoring of round {run.head.round}"
    answers, missing = await from_a_quorum(run.plan, dispatcher, what, work)
    missing += run.plan.late.sites if run.plan.late and work else []
    record: Record = {MISSING_SITES: [*sorted(missing)]} if missing else {}
    by_holder: dict[str, dict[str, Record]] = {}
    for split in run.plan.held_out:
        scores = [each for each in answers if each.split == split and each.examples]
        record |= await in_thread(figures_of, run.plan, split, scores)
        record |= await _summed_own_metrics(run, dispatcher, split, scores)
        for (kind, name), its in _by_holder(scores).items():
            own = await in_thread(figures_of, run.plan, split, its)
            examples = sum({id(each.shard): each.examples for each in its}.values())
            its_record = by_holder.setdefault(kind, {}).setdefault(name, {})
            its_record.update(own, **{f"{split}_examples": examples})
    return record | {kind: dict(holders) for kind, holders in by_holder.items()}


def _by_holder(scores: list[Score]) -> dict[tuple[str, str], list[Score]]:
    """By a key of the history, and the holder's name under it."""
    groups = defaultdict(list)
    for each in scores:
        if each.shard.site != POOL:
            groups["sites", each.shard.site].append(each)
        if each.shard.owner and (each.shard.site == POOL or each.shard.owner != each.shard.site):
            groups["by_client", each.shard.owner].append(each)
    return groups


def figures_of(plan: Plan, split: str, scores: list[Score]) -> Record:
    if not scores:
        return {}
    figures: Record = {}
    for metric in ("loss", "accuracy"):
        given = [each for each in scores if each.has(metric)]
        if total := sum(each.weight for each in given):
            mean = sum(each.weight / total * getattr(each.scored, metric) for each in given)
            deviations = [
                each.weight / total * getattr(each.scored, f"{metric}_deviation") for each in given
            ]
            figures |= reported(split, metric, mean, deviations)
    for name in (each.key for each in plan.blueprint.metrics if not each.function):
        try:
            figures[f"{split}_{name}"] = _built_in(name, scores)
        except (InvalidInput, Unfit, LookupError, TypeError, ValueError) as error:
            raise RunFailed(f"the holders' statistics for {name} do not fit: {error}") from error
    return figures | mean_numbers(split, [(each.weight, each.scored.numbers) for each in scores])


def _built_in(name: str, scores: list[Score]) -> JsonValue:
    if _are_of_different_rows(scores):
        return value_of(name, [each.scored.statistics for each in scores])
    values = [value_of(name, [each.scored.statistics]) for each in scores]
    known = [(v, each.weight) for v, each in zip(values, scores, strict=True) if v is not None]
    if not known:
        return None
    mean: JsonValue = np.average([v for v, _ in known], 0, [weight for _, weight in known]).tolist()
    return mean


def _are_of_different_rows(scores: list[Score]) -> bool:
    return all(each.share == 1 for each in scores)


async def _summed_own_metrics(
    run: StoredRun, dispatcher: Dispatcher, split: str, scores: list[Score]
) -> Record:
    """Their `compute` is the user's code, so a worker runs it on the sum of the holders' states."""
    if len(scores) < 2 or not _are_of_different_rows(scores):
        return {}
    names = (own_statistic(each.key) for each in run.plan.blueprint.metrics)
    held = {name: [each.scored.statistics.get(name) for each in scores] for name in names}
    if not (totals := {name: _sum(name, its) for name, its in held.items() if all(its)}):
        return {}
    shards = {each.shard.site: each.shard for each in scores}
    merged = await from_any_site(
        run.plan,
        dispatcher,
        f"computing the {split} metrics of round {run.head.round}",
        shards,
        lambda site: _score(run, dispatcher, split, shards[site], None, 1, totals),
    )
    return mean_numbers(split, [(1, merged.scored.numbers)])


def _sum(name: str, holders: list[Totals | None]) -> Totals:
    first, parts = holders[0] or {}, [each or {} for each in holders]
    try:
        return {k: [*map(sum, zip(*(each[k] for each in parts), strict=True))] for k in first}
    except (KeyError, ValueError):
        raise RunFailed(f"the holders' states of {name} differ in shape") from None


def mean_numbers(split: str, weighted: Sequence[tuple[float, Mapping[str, float]]]) -> Record:
    """Each over those for whom it is defined. A loss that is not finite is never passed over."""
    record: Record = {}
    for key in filter(is_figure_name, dict.fromkeys(chain(*(its for _, its in weighted)))):
        given = [(weight, its[key]) for weight, its in weighted if weight and key in its]
        known = [
            (weight, value) for weight, value in given if key == "loss" or not math.isnan(value)
        ]
        total = sum(weight for weight, _ in known)
        mean = sum(weight / total * value for weight, value in known) if known else math.nan
        record |= reported(split, key, mean, [])
    return record


def reported(split: str, metric: str, mean: float, deviations: list[float]) -> Record:
    """A figure for the history. `deviations` are those of the independent noises in it."""
    key = f"{split}_{metric}"
    if not math.isfinite(mean):
        return {key: None}  # for JSON
    if not any(deviations):
        return {key: mean}
    most = MAX_LOSS if metric == "loss" else 1.0
    return {key: min(max(mean, 0.0), most), f"{key}_uncertainty": 2 * math.hypot(*deviations)}


def models_to_score(run: StoredRun, shard: Shard) -> dict[str | None, float]:
    """Whose model to score at a site, and its share. With personal layers each client has one."""
    if not run.plan.blueprint.differs_by_client:
        return {None: 1.0}
    if shard.owner:
        return {shard.owner: 1.0}
    site, counted = shard.site, run.history[-1]["clients"]
    assert isinstance(counted, list)
    shards = run.plan.clients
    clients = map(str, counted) if site == POOL else (c for c in shards if shards[c].site == site)
    rows = {client: shards[client].rows for client in clients if shards[client].rows}
    return {client: size / sum(rows.values()) for client, size in rows.items()} or {None: 1.0}


def scoring_task(
    run: StoredRun,
    dispatcher: Dispatcher,
    split: str,
    shard: Shard,
    client: str | None,
    totals: dict[str, Totals] | None = None,
) -> Task:
    noise = run.plan.privacy.scores if run.plan.privacy else None
    return tasks.inference_task(
        run, dispatcher.inbox, Evaluate, shard, client, split, privacy=noise, totals=totals or {}
    )


async def _score(
    run: StoredRun,
    dispatcher: Dispatcher,
    split: str,
    shard: Shard,
    client: str | None,
    share: float,
    totals: dict[str, Totals] | None = None,
) -> Score:
    result = await dispatcher.perform(
        task := scoring_task(run, dispatcher, split, shard, client, totals)
    )
    if isinstance(outcome := result.outcome, EvaluateOutcome):
        if not run.plan.has_accuracy:  # A worker goes by shapes alone.
            outcome = outcome.model_copy(update={"accuracy": None})
        return Score(split, shard, share, outcome)
    await in_thread(dispatcher.spool.discard, result)
    why = outcome if isinstance(outcome, Failed) else Failed(reason="it returned no scores")
    place = "" if shard.site == POOL else f" at site {shard.site}"
    raise RunFailed(f"the {split} evaluation of round {task.round} failed{place}: {why.explained}")
