"""Starting a run without sites that are away, and letting each join when it comes."""

import asyncio
from collections.abc import Collection
from typing import NoReturn

import structlog

from fedq_common.concurrency import in_thread, task_group
from fedq_common.data.column_names import ColumnNames
from fedq_common.data.layout import agree
from fedq_common.errors import InvalidInput, RunFailed
from fedq_common.forms import policy
from fedq_coordinator.admission import survey
from fedq_coordinator.admission.rules import Facts, limited_sites, problems_of, refuse
from fedq_coordinator.admission.secure import site_problems
from fedq_coordinator.admission.site_shards import holders_at
from fedq_coordinator.aggregation.left_out import LeftOut
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.dispatch.waiting import silent_sites
from fedq_coordinator.state.plan import Plan
from fedq_coordinator.state.store import StoredRun
from fedq_protos.job import Job
from fedq_protos.reports import Failed, Outcome
from fedq_protos.surveys import Profile, SurveyOutcome

log = structlog.get_logger()

# A site that does not fit may mend its data or its policy.
_ASK_AGAIN_SECONDS = 60


def require_start_without(job: Job, absent: Collection[str], clients: int) -> None:
    """`clients` are those of the sites that have answered."""
    sampled = max(1, round(job.round.fraction * clients)) if clients else 0
    obstacles = {
        "round.min_clients is not set": not job.round.min_clients,
        "the others do not make up round.min_clients": sampled < (job.round.min_clients or 0),
        "the noise of [privacy] depends on every site's size": job.privacy,
        "secure_aggregation begins with every site's key": job.secure_aggregation,
        "data.clients counts its clients too": job.data.clients and not job.model.flower,
        "train.batch_size lists its clients too": len(job.train.batch_size) > 1,
    }
    for reason in (reason for reason, applies in obstacles.items() if applies):
        why = silent_sites(absent, job.round.deadline)
        raise RunFailed(f"{why}, and the run cannot start without it: {reason}")


class Joining:
    """A crash loses only answers that are not yet in the plan, and the sites are asked again."""

    def __init__(self, run: StoredRun, dispatcher: Dispatcher) -> None:
        self._run, self._dispatcher = run, dispatcher
        self._ready: dict[str, Profile] = {}
        self._objections: dict[str, str] = {}

    def left_out(self) -> dict[str, LeftOut]:
        late = self._run.plan.late
        return {
            site: LeftOut(self._objections.get(site, "its site has not joined yet"), cause="late")
            for site in (late.sites if late else ())
        }

    async def keep_asking(self) -> NoReturn:
        await self._dispatcher.is_serving.wait()
        async with task_group() as asking:
            for site in self.left_out():
                asking.create_task(self._ask_until_it_fits(site))
            while True:
                await asyncio.Future()

    async def _ask_until_it_fits(self, site: str) -> None:
        late = self._run.plan.late
        assert late
        question = late.question.model_copy(update={"run": self._run.id})
        question = survey.addressed(question, site, self._dispatcher.inbox)
        while site not in self._ready:
            result = await self._dispatcher.perform(question)
            await in_thread(self._dispatcher.spool.discard, result)
            try:
                self._ready[site] = _fitting_profile(self._run.plan, site, result.outcome)
            except InvalidInput as error:
                log.warning("a site cannot join", site=site, reason=str(error))
                self._objections[site] = f"its site cannot join: {error}"
                await asyncio.sleep(_ASK_AGAIN_SECONDS)

    async def admit_those_ready(self, at_rest: asyncio.Lock) -> None:
        """Between rounds."""
        for site in [site for site in self.left_out() if site in self._ready]:
            async with at_rest:
                await in_thread(
                    self._run.amend, _joined(self._run.plan, site, self._ready[site]), {}
                )
            log.info("site joined", site=site, round=self._run.head.round + 1)


def _fitting_profile(plan: Plan, site: str, answer: Outcome) -> Profile:
    if not (isinstance(answer, SurveyOutcome) and answer.profile):
        raise InvalidInput(answer.reason if isinstance(answer, Failed) else "it gave no answer")
    job, profile = plan.job, answer.profile
    reasons = [policy.refusal(plan.blueprint.form, answer.terms)]
    reasons += [policy.unlisted(name, answer.terms.allow) for name in job.functions.values()]
    refuse(InvalidInput(reason) for reason in reasons if reason)
    refuse(site_problems({site: answer}, is_secure=False))
    limited = limited_sites(job.data.dataset or "", {site: answer}, trains=True)
    refuse(problems_of(Facts(job, limited=limited)))
    holders_at(site, job.data, profile, plan.layout)
    if profile.columns:
        _require_alike(plan, profile)
    return profile


def _require_alike(plan: Plan, profile: Profile) -> None:
    assert plan.late
    like, planned = plan.late.like, plan.layout
    ours = like.layout.model_copy(update={"classes": planned.classes})
    agreed = agree({"the run": ours, "it": profile.layout}, plan.job.data.reading)
    if strays := sorted(set(agreed.classes or []) - set(planned.classes or [])):
        raise InvalidInput(f"it has the class {strays[0]!r:.80}, which the model was made without")
    theirs, needed = (
        _traits(each, ColumnNames(planned.features or [])) for each in (profile, like)
    )
    for trait in (trait for trait in needed if theirs[trait] != needed[trait]):
        raise InvalidInput(f"it differs from the other sites in {trait}")


def _traits(profile: Profile, features: ColumnNames) -> dict[str, object]:
    asked, columns = profile.preparation, profile.columns
    return {
        "the shape of its examples": bool(profile.text) or {k: v.shape for k, v in columns.items()},
        "`divide_by`": profile.divide_by,
        "`mean` and `std`": profile.normalisation,
        "`task`": profile.task,
        "`categorical`": {
            name: v for k, v in asked.categorical.items() if (name := features.spelling(k))
        },
        "`normalize`": asked.normalize,
        'missing = "mean"': asked.missing == "mean",
    }


def _joined(plan: Plan, site: str, profile: Profile) -> Plan:
    assert plan.late
    clients, held_out = holders_at(site, plan.job.data, profile, plan.layout)
    clients = plan.clients | clients
    still_late = [each for each in plan.late.sites if each != site]
    data = plan.job.data.model_copy(update={"clients": len(clients)})
    changes = {
        "job": plan.job.model_copy(update={"data": data}),
        "clients": clients,
        "held_out": {
            split: [*plan.held_out.get(split, []), *held_out.get(split, [])]
            for split in plan.held_out | held_out
        },
        "late": plan.late.model_copy(update={"sites": still_late}) if still_late else None,
    }
    return plan.model_copy(update=changes)
