"""Waiting for several sites under a deadline."""

import asyncio
import time
from collections.abc import Callable, Collection, Coroutine, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from fedq_common.concurrency import task_group
from fedq_common.errors import RunFailed
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.dispatch.wording import some

Value = TypeVar("Value")

_REVIEW_SECONDS = 0.5


class InTime(NamedTuple, Generic[Value]):
    results: list[Value]
    missing: list[str]


async def wait_for_sites(
    dispatcher: Dispatcher,
    work: Sequence[tuple[str, Coroutine[Any, Any, Value]]],
    deadline: float | None,
    can_do_without: Callable[[set[str]], bool] = lambda sites: False,
    is_enough: Callable[[list[Value]], bool] | None = None,
) -> InTime[Value]:
    """Each piece of work is for one site, and only sites that finish all of theirs count.

    Past the deadline, sites that are needed are waited for as long as they are heard from. Others
    that are heard from get a second deadline, since this work may have queued behind a round's.
    `is_enough`, given the results so far, can end the wait before that.
    """
    began, patience = time.monotonic(), max(deadline or 0, dispatcher.timeouts.silence)

    def is_silent(site: str) -> bool:
        return min(dispatcher.progress.silence_of(site), time.monotonic() - began) >= patience

    def is_overdue(site: str) -> bool:
        is_at_work = dispatcher.progress.silence_of(site) < dispatcher.timeouts.silence
        return not is_at_work or time.monotonic() - began >= 2 * (deadline or 0)

    async with task_group() as group:
        running = {group.create_task(each): site for site, each in work}
        late, until = set(running), asyncio.FIRST_COMPLETED if is_enough else asyncio.ALL_COMPLETED
        while late:
            timeout = deadline and max(began + deadline - time.monotonic(), _REVIEW_SECONDS)
            _, late = await asyncio.wait(late, timeout=timeout, return_when=until)
            if is_enough and is_enough([each.result() for each in running if each not in late]):
                break
            missing = {running[each] for each in late}
            is_past = deadline and time.monotonic() >= began + deadline
            if is_past and all(map(is_overdue if can_do_without(missing) else is_silent, missing)):
                break
        for each in late:
            each.cancel()
    missing = {running[each] for each in late}
    results = [each.result() for each, site in running.items() if site not in missing]
    return InTime(results, sorted(missing))


def silent_sites(sites: Collection[str], deadline: float | None) -> str:
    return f"site {some(sorted(sites))} did not answer within round.deadline ({deadline:g} s)"


def require_all(sites: Collection[str], answered: Collection[str], deadline: float | None) -> None:
    if missing := set(sites) - set(answered):
        raise RunFailed(silent_sites(missing, deadline))
