"""What secure aggregation needs of a job and its sites, and their statistics under masks."""

import secrets
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain

from fedq_common.errors import InvalidInput
from fedq_common.secure.charter import charter_for
from fedq_common.secure.figures import pooled_statistics
from fedq_coordinator.admission.rules import refuse
from fedq_coordinator.aggregation.secure_sums import Gathered, SecureSums
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.dispatch.one_off import perform_each
from fedq_coordinator.dispatch.waiting import require_all
from fedq_coordinator.state.plan import Plan, SecurePlan
from fedq_protos.job import Job, RoundSettings
from fedq_protos.reports import ReceiptOutcome
from fedq_protos.secure import Masking, SiteLimits, Slot
from fedq_protos.surveys import Survey, SurveyOutcome


def site_problems(
    answers: Mapping[str, SurveyOutcome], *, is_secure: bool
) -> Iterator[InvalidInput]:
    limits = limits_in(answers)
    for site in answers:
        if not is_secure and site in limits and limits[site].required:
            yield InvalidInput(f"site {site} takes only jobs with secure_aggregation = true")
        elif is_secure and site not in limits:
            yield InvalidInput(f"secure_aggregation: the file of site {site} has no such table")
        elif is_secure and (strangers := sorted(answers.keys() - {site, *limits[site].peers})):
            yield InvalidInput(
                f"secure_aggregation: the `peers` of site {site} lack {', '.join(strangers)}"
            )
    if is_secure and limits:
        needed = charter_for("any", None, {site: [] for site in answers}, limits.values()).min_sites
        if needed > len(answers):
            yield InvalidInput(
                f"secure_aggregation: the sites' min_sites and colluders call for {needed} sites, "
                f"and the job has {len(answers)}"
            )


def limits_in(answers: Mapping[str, SurveyOutcome]) -> dict[str, SiteLimits]:
    told = {site: its.terms.secure_aggregation for site, its in answers.items()}
    return {site: its for site, its in told.items() if its}


def secure_plan(job: Job, answers: Mapping[str, SurveyOutcome]) -> SecurePlan | None:
    return SecurePlan(limits=limits_in(answers)) if job.secure_aggregation else None


def plan_problems(plan: Plan, *, trains: bool) -> Iterator[InvalidInput]:
    if not plan.job.secure_aggregation:
        return
    if not plan.secure:
        yield InvalidInput("secure_aggregation: the plan lacks the sites' limits")
        return
    job, clients = plan.job, Counter(shard.site for shard in plan.clients.values())
    for split, shards in plan.held_out.items():
        is_needed = not trains or (
            (job.checkpoints.best or job.early_stopping) and job.best_metric.startswith(split)
        )
        if is_needed and (reason := plan.why_not_summed(split)):
            yield InvalidInput(f"secure_aggregation: {reason}")
        shared = (each.site for each in shards if not each.owner and clients[each.site] > 1)
        if plan.blueprint.differs_by_client and (site := next(shared, None)):
            yield InvalidInput(
                f"secure_aggregation: each client of site {site} has its own model, so each needs "
                f"its own {split} data"
            )
    if (
        strangers := {each.site for each in chain(*plan.held_out.values())}
        - plan.secure.limits.keys()
    ):
        yield InvalidInput(f"secure_aggregation: site {min(strangers)} is not one of the job's")
    if not trains and any(each.function for each in plan.blueprint.metrics):
        yield InvalidInput("secure_aggregation: your own metrics cannot be summed under masks")


async def with_pooled_statistics(
    dispatcher: Dispatcher,
    questions: Mapping[str, Survey],
    answers: dict[str, SurveyOutcome],
    deadline: float | None,
) -> dict[str, SurveyOutcome]:
    """The first site's profile gets those of all. They are summed in a run of their own."""
    asked = next(iter(questions.values()))
    profiles = {site: its.profile for site, its in answers.items() if its.profile}
    is_wanted = asked.describes or any(
        its.preparation.keys_that_measure for its in profiles.values()
    )
    if not (asked.is_secure and is_wanted and asked.layout is None and not asked.is_private):
        return answers
    require_all(questions, answers, deadline)
    refuse(site_problems(answers, is_secure=True))
    for its in profiles.values():
        for name in (name for name, levels in its.preparation.categorical.items() if not levels):
            raise InvalidInput(
                "secure_aggregation: names cannot be summed, so list the levels, as in "
                f"categorical = {{ {name} = [...] }}"
            )
    slot = Slot(run=secrets.token_hex(6), round=0, purpose="statistics")

    async def gather() -> Gathered:
        masked = [
            each.model_copy(
                update={"id": f"statistics-0-{slot.run}-{place}", "masking": Masking(slot=slot)}
            )
            for place, each in enumerate(questions.values())
        ]
        done = await perform_each(dispatcher, masked, deadline)
        outcomes = [r.outcome for _, r in done if isinstance(r.outcome, ReceiptOutcome)]
        require_all(questions, [each.receipt.site for each in outcomes], deadline)
        return Gathered(outcomes=outcomes, lost={})

    charter = charter_for(
        slot.run, asked.dataset, {k: [] for k in answers}, limits_in(answers).values()
    )
    settings = RoundSettings(deadline=deadline, stall_timeout=asked.stall_timeout)
    gathered, opened = await SecureSums(asked.run, charter, dispatcher, _Unkept(), settings).sum(
        0, "statistics", gather
    )
    site, profile = next(iter(profiles.items()))
    pooled = pooled_statistics(opened.figures, gathered.examples, profile.layout.features or [])
    profile = profile.model_copy(update={"statistics": pooled})
    return answers | {site: answers[site].model_copy(update={"profile": profile})}


class _Unkept:
    """After a crash the statistics are summed again, under a new name."""

    def seal_of(self, name: str) -> None:
        return None

    def seal(self, name: str, content: str) -> None:
        pass
