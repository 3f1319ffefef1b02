"""The deadline and the quorum, for the tasks of a run that are not training."""

from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from fedq_common.errors import RunFailed
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.dispatch.waiting import InTime, silent_sites, wait_for_sites
from fedq_coordinator.state.plan import Plan

Value = TypeVar("Value")


def can_do_without(plan: Plan, sites: set[str]) -> bool:
    needed = plan.job.round.min_clients
    return needed is not None and sum(s.site not in sites for s in plan.clients.values()) >= needed


async def from_a_quorum(
    plan: Plan,
    dispatcher: Dispatcher,
    what: str,
    work: Sequence[tuple[str, Coroutine[Any, Any, Value]]],
) -> InTime[Value]:
    """It does without late sites if the others have round.min_clients clients."""
    deadline = plan.job.round.deadline
    answers = await wait_for_sites(dispatcher, work, deadline, partial(can_do_without, plan))
    if answers.missing and not can_do_without(plan, set(answers.missing)):
        why = silent_sites(answers.missing, deadline)
        raise RunFailed(f"{what} failed: {why}, and the others do not make up round.min_clients")
    return answers


async def from_any_site(
    plan: Plan,
    dispatcher: Dispatcher,
    what: str,
    sites: Iterable[str],
    ask: Callable[[str], Coroutine[Any, Any, Value]],
) -> Value:
    """The answer of the first that is not silent."""
    deadline, tried = plan.job.round.deadline, dict.fromkeys(sites)
    for site in tried:
        if results := (await wait_for_sites(dispatcher, [(site, ask(site))], deadline)).results:
            return results[0]
    raise RunFailed(f"{what} failed: {silent_sites(tried, deadline)}")
