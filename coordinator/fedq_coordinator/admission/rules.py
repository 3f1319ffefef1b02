"""Every rule about which jobs may run, in one list.

The planner applies it to what it knows so far, so that nobody waits to be refused. Admission
applies it to the final plan, and decides.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from textwrap import indent
from typing import NamedTuple

from torch import nn

from fedq_common.errors import InvalidInput, NotAllowed, OverBudget
from fedq_common.privacy.objections import form_objection, job_objections, model_objection
from fedq_common.strategies import objection, strategy_named, takes_the_mean
from fedq_coordinator.state.plan import Plan
from fedq_protos.forms import Form
from fedq_protos.job import Job
from fedq_protos.model_spec import LIGHTNING
from fedq_protos.privacy import Balance
from fedq_protos.secure import FEWEST_SITES
from fedq_protos.sources import HELD_OUT
from fedq_protos.surveys import SurveyOutcome

Problems = Iterator[InvalidInput]


class LimitedData(NamedTuple):
    """An upload or a site's dataset that has a privacy_limit, and what the run does with it."""

    name: str
    balance: Balance
    is_trained: bool
    is_scored: bool


@dataclass(frozen=True)
class Facts:
    """What is None is not known yet, or not here, and the rules about it are passed over."""

    job: Job
    trains: bool = True
    model: nn.Module | None = None
    form: Form | None = None
    held_out: Collection[str] | None = None
    has_accuracy: bool | None = None
    has_class_names: bool = False
    # Of a run that only scores. One that trains says so in its job.
    noises_scores: bool = False
    limited: Sequence[LimitedData] = ()
    # The held-out splits that are known to hold training records.
    overlapping: Collection[str] = ()
    # The user's step reads ctx.state or ctx.client, and is also what scores.
    scores_by_client: bool = False

    @classmethod
    def of(cls, plan: Plan, *, trains: bool = True) -> "Facts":
        is_noised = not trains and plan.privacy is not None
        form, own = plan.blueprint.form, plan.blueprint.own
        by_client = bool(own and own.scores_by_client and plan.held_out)
        return cls(plan.job, trains, form=form, noises_scores=is_noised, scores_by_client=by_client)

    @property
    def has_exact_scores(self) -> bool:
        asked = self.trains and self.job.privacy and self.job.privacy.noises_metrics
        return not (asked or self.noises_scores)


def limited_sites(
    dataset: str, answers: Mapping[str, SurveyOutcome], *, trains: bool
) -> list[LimitedData]:
    return [
        LimitedData(
            f"the dataset {dataset} at site {site}",
            answer.budget,
            is_trained=trains,
            is_scored=not trains or any(any(answer.profile.rows.get(s, [])) for s in HELD_OUT),
        )
        for site, answer in answers.items()
        if answer.budget and answer.profile
    ]


def _strategy(facts: Facts) -> Problems:
    job = facts.job
    if job.data.population and (reason := objection(strategy_named(job.strategy), job)):
        yield InvalidInput(f"the strategy {job.strategy.name} does not suit this job: {reason}")


def _best_round(facts: Facts) -> Problems:
    job, splits = facts.job, facts.held_out
    if not (job.early_stopping or job.checkpoints.best):
        return
    split, _, metric = job.best_metric.partition("_")
    if split != "train" and splits is not None and split not in splits:
        yield InvalidInput(f"early stopping and the best model need data.{split}")
    if split == "train" and job.privacy:
        yield InvalidInput("checkpoints.best: with [privacy], choose a score on held-out data")
    if job.train.step or job.train.fit or job.evaluate.step or job.model.flower:
        return  # Their names show only as they run.
    known = (
        ["loss"]
        if split == "train"
        else ["loss", "accuracy", *(m.key for m in job.evaluate.metrics)]
    )
    if metric not in known:
        yield InvalidInput(
            f"checkpoints.best: list {metric} in evaluate.metrics, or choose another"
        )
    elif metric == "accuracy" and facts.has_accuracy is False:
        yield InvalidInput(f"checkpoints.best: the loss {job.train.loss.name} has no accuracy")


def _own_training(facts: Facts) -> Problems:
    """Keys that the user's own code would leave without effect."""
    job, train = facts.job, facts.job.train
    of_the_loop = [
        "train.clip_grad_norm",
        "train.accumulate",
        "train.precision",
        "train.keep_optimizer_state",
    ]
    if job.model.flower:
        read = ("model.flower", "model.args", "model.weights", "data.clients", "data.sites")
        read += ("train.args", "train.threads", "evaluate.every")  # type: ignore[assignment]
        owner, unread = "model.flower", [key for key in _keys_set(job) if key not in read]
    elif train.fit:
        owner, unread = "train.fit", [key for key in _keys_set(job) if key in of_the_loop]
        unread += ["train.optimizer.groups"] * bool(train.optimizer.groups)
        unread += ["train.schedule.unit"] * (train.schedule.unit == "step")
    elif train.step == LIGHTNING:
        owner, unread = (
            'step = "lightning"',
            [key for key in _keys_set(job) if key == "train.schedule"],
        )
        unread += ["train.optimizer.groups"] * bool(train.optimizer.groups)
    else:
        owner, unread = "", []
    if unread:
        yield InvalidInput(f"with {owner}, nothing would use {', '.join(unread)}")
    is_read = (train.step and train.step != LIGHTNING) or train.fit or job.evaluate.step
    if train.args and not (is_read or job.model.flower):
        yield InvalidInput("train.args is for your own train.step, train.fit or evaluate.step")


def _keys_set(job: Job) -> Iterator[str]:
    """To something other than their defaults."""
    for table in ("model", "data", "train", "evaluate"):
        yield from (
            f"{table}.{key}" for key in getattr(job, table).model_dump(exclude_defaults=True)
        )
    yield from ["personal"] * bool(job.personal)


def _privacy(facts: Facts) -> Problems:
    if not (job := facts.job).privacy:
        return
    for reason in job_objections(job):
        yield InvalidInput(f"[privacy] does not suit this job: {reason}")
    if facts.scores_by_client and job.protects == "client":
        yield InvalidInput(
            "[privacy] does not suit this job: its step reads ctx.state or ctx.client, so each "
            "client would be scored on its own; name a train.loss to score by"
        )
    flaw = None if facts.model is None else model_objection(facts.model)
    if flaw := flaw or (form_objection(facts.form) if facts.form else None):
        yield InvalidInput(flaw)
    if facts.has_class_names and not (job.data.classes or job.data.sites):
        yield InvalidInput(
            "the classes found in the data could reveal a record; "
            "with [privacy], list every possible class as data.classes"
        )
    for split in facts.overlapping if facts.has_exact_scores else ():
        yield InvalidInput(
            f"the run cannot be private: its {split} data holds the training records, "
            "and their scores would have no noise; give metric_eps"
        )


def _secure_aggregation(facts: Facts) -> Problems:
    if not (job := facts.job).secure_aggregation:
        return
    strategy, name = strategy_named(job.strategy), f"the strategy {job.strategy.name}"
    own_metrics = [key for key in job.functions if key.startswith("evaluate.metrics.")]
    objections = {
        "the pool's data is the coordinator's own; name data.sites": not job.data.sites,
        f"it needs at least {FEWEST_SITES} sites": 0 < len(job.data.sites) < FEWEST_SITES,
        "sums over changing samples could be subtracted; remove round.fraction": (
            job.round.fraction < 1
        ),
        "masked updates do not compress; remove [compression]": job.compression,
        f"{name} compresses its updates, and masked ones do not compress": strategy.compresses,
        f"{name} counts updates one by one as they arrive": strategy.results_per_round(job),
        f"{name} looks at each client's update": not takes_the_mean(strategy),
        f"your own metric cannot be summed; remove {', '.join(own_metrics)}": own_metrics,
    }
    for reason in (reason for reason, applies in objections.items() if applies):
        yield InvalidInput(f"secure_aggregation does not suit this job: {reason}")


def _limits(facts: Facts) -> Problems:
    """Each site would refuse by itself, but by then another might have spent some of its budget."""
    for data in facts.limited:
        reasons = []
        if facts.form and facts.form.kind == "code":
            reasons.append("a model that is shipped as code could do anything with the records")
        if unguarded := facts.job.functions.keys() - {"train.loss", "train.step"}:
            reasons.append(f"your own code may not run on it as {', '.join(sorted(unguarded))}")
        if data.is_trained and facts.job.protects != "record":
            reasons.append('training must be private: give eps, or [privacy] with unit = "record"')
        if data.is_scored and facts.has_exact_scores:
            reasons.append("its scores must be noised: give metric_eps, or privacy.metric_epsilon")
        if reasons:
            so = ", and ".join(reasons)
            yield NotAllowed(f"{data.name} has a privacy_limit, so {so}. It has {data.balance}")


def problems_of(facts: Facts) -> Problems:
    of_training = _strategy, _own_training, _best_round, _privacy, _secure_aggregation
    for rule in (*(of_training if facts.trains else ()), _limits):
        yield from rule(facts)


def refuse(problems: Iterable[InvalidInput]) -> None:
    """Raise all of them as one error, if there are any."""
    if len(found := list(problems)) == 1:
        raise found[0]
    for kind in (NotAllowed, OverBudget, InvalidInput):
        if any(isinstance(each, kind) for each in found):
            listed = "".join(f"\n- {indent(str(each), '  ').lstrip()}" for each in found)
            raise kind(f"the job has {len(found)} problems:{listed}")
