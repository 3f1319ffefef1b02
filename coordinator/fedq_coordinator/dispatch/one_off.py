"""Tasks that belong to no round: a survey before a run, or predictions after one."""

from collections.abc import Sequence

from fedq_common.concurrency import in_thread, race
from fedq_common.errors import InvalidInput
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.dispatch.progress import say_what_is_awaited
from fedq_coordinator.dispatch.waiting import wait_for_sites
from fedq_protos.reports import Failed, Result
from fedq_protos.tasks import Request


async def perform_all(
    dispatcher: Dispatcher, requests: Sequence[Request], deadline: float | None = None
) -> list[tuple[Request, Result]]:
    """With their uploads in the spool, but without those of sites that stay silent for the
    deadline. A failure raises InvalidInput.
    """

    async def perform(request: Request) -> tuple[Request, Result]:
        result = await dispatcher.perform(request)
        if isinstance(failure := result.outcome, Failed):
            named = failure.reason.startswith(f"site {request.site}")
            raise InvalidInput(f"{'' if named else f'site {request.site}: '}{failure.explained}")
        if not result.uploads():  # Or it would answer the same request on a later day.
            await in_thread(dispatcher.spool.discard, result)
        return request, result

    try:
        watch = say_what_is_awaited(dispatcher.progress, lambda: requests[0].round)
        work = [(request.site, perform(request)) for request in requests]
        waiting = wait_for_sites(dispatcher, work, deadline)
        return (await race(waiting, dispatcher.serve(), watch)).results
    finally:
        await dispatcher.leave()
