"""Tasks that belong to no round: a survey before a run, or predictions after one."""

from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from fedq_common.concurrency import in_thread, race
from fedq_common.errors import InvalidInput
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.dispatch.progress import say_what_is_awaited
from fedq_coordinator.dispatch.waiting import wait_for_sites
from fedq_protos.reports import Failed, Result
from fedq_protos.tasks import Request

Value = TypeVar("Value")


async def while_serving(
    dispatcher: Dispatcher, work: Coroutine[Any, Any, Value], round_number: int = 0
) -> Value:
    """The dispatcher leaves the broker when the work ends."""
    try:
        watch = say_what_is_awaited(dispatcher.progress, lambda: round_number)
        return await race(work, dispatcher.serve(), watch)
    finally:
        await dispatcher.leave()


async def perform_each(
    dispatcher: Dispatcher, requests: Sequence[Request], deadline: float | None
) -> list[tuple[Request, Result]]:
    """With their uploads in the spool, but without those of sites that stay silent for the
    deadline. A failure raises InvalidInput.
    """

    async def perform(request: Request) -> tuple[Request, Result]:
        result = await dispatcher.perform(request)
        if not result.uploads():  # Or it would answer the same request on a later day.
            await in_thread(dispatcher.spool.discard, result)
        if isinstance(failure := result.outcome, Failed):
            named = failure.reason.startswith(f"site {request.site}")
            raise InvalidInput(f"{'' if named else f'site {request.site}: '}{failure.explained}")
        return request, result

    work = [(request.site, perform(request)) for request in requests]
    return (await wait_for_sites(dispatcher, work, deadline)).results


async def perform_all(
    dispatcher: Dispatcher, requests: Sequence[Request], deadline: float | None = None
) -> list[tuple[Request, Result]]:
    work = perform_each(dispatcher, requests, deadline)
    return await while_serving(dispatcher, work, requests[0].round if requests else 0)
