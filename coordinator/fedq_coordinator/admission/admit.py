"""The one step between a final plan and a run, at every start, resume and test."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

from fedq_common.concurrency import in_thread
from fedq_common.errors import InvalidInput, OverBudget
from fedq_coordinator.admission import survey
from fedq_coordinator.admission.changes import changed_classes, changed_rows
from fedq_coordinator.admission.rules import Facts, limited_sites, problems_of, refuse
from fedq_coordinator.admission.secure import plan_problems
from fedq_coordinator.admission.survey import AskSites
from fedq_coordinator.state.plan import Plan
from fedq_coordinator.state.privacy_cost import planned_at
from fedq_protos.shards import AtSite
from fedq_protos.surveys import Survey


async def admit(
    run: str,
    plan: Plan,
    facts: Facts,
    ask: AskSites,
    calibrate: Callable[[Plan], Plan] | None = None,
    *,
    resuming: bool = False,
) -> Plan:
    """The plan with its noise, or all the reasons why it cannot run. Nothing is spent either way.

    A site of an earlier release does not say what it can afford, and nor does one that is still
    silent at the rounds' deadline. Each still enforces its own limit.
    """
    refuse(chain(problems_of(facts), plan_problems(plan, trains=facts.trains)))
    if plan.late and facts.trains and (plan.job.privacy or not plan.job.round.min_clients):
        raise InvalidInput(
            f"site {', '.join(plan.late.sites)} has not joined, so the run needs "
            "round.min_clients, and cannot have [privacy]"
        )
    plan = await in_thread(calibrate, plan) if calibrate else plan
    if not plan.privacy or not (questions := _questions(run, plan, facts.trains, resuming)):
        return plan
    answers = await ask(questions, plan.job.round.deadline)
    dataset = next(iter(questions.values())).dataset or ""
    facts = replace(facts, limited=limited_sites(dataset, answers, trains=facts.trains))
    costs = (
        OverBudget(f"the dataset {dataset} at site {site} cannot afford the run: {its.over_budget}")
        for site, its in answers.items()
        if its.over_budget
    )
    profiles = {site: its.profile for site, its in answers.items() if its.profile}
    changes = list(changed_rows(plan, profiles, trains=facts.trains))
    if facts.trains and not resuming:  # Only then do the sites say which classes they list.
        changes += changed_classes(plan, profiles)
    refuse(chain(problems_of(facts), changes, costs))
    return plan


def _questions(run: str, plan: Plan, trains: bool, resuming: bool) -> dict[str, Survey]:
    shards = plan.clients.values() if trains else chain(*plan.held_out.values())
    sources = {each.site: each.source for each in shards if isinstance(each.source, AtSite)}
    return {
        site: survey.question(run, plan.job, source.dataset, [], uses_dp=True).model_copy(
            update={
                "reading": source.reading,
                # Without it, a site refuses if it would have to find its classes in the records.
                "layout": source.layout if resuming or not trains else None,
                "planned": planned_at(plan, site),
            }
        )
        for site, source in sources.items()
    }
