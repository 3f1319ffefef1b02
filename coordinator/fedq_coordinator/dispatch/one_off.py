"""Tasks that belong to no round: a survey before a run, or predictions after one."""

import asyncio
from collections.abc import Sequence

from fedq_common.concurrency import in_thread, race, task_group
from fedq_common.errors import InvalidInput
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.dispatch.progress import say_what_is_awaited
from fedq_protos.reports import Failed, Result
from fedq_protos.tasks import Request


async def perform_all(
    dispatcher: Dispatcher, requests: Sequence[Request], deadline: float | None = None
) -> list[tuple[Request, Result]]:
    """Those that end in time, with their uploads in the spool. A failure raises InvalidInput."""

    async def perform(request: Request) -> tuple[Request, Result]:
        result = await dispatcher.perform(request)
        if isinstance(failure := result.outcome, Failed):
            named = failure.reason.startswith(f"site {request.site}")
            raise InvalidInput(f"{'' if named else f'site {request.site}: '}{failure.explained}")
        if not result.uploads():  # Or it would answer the same request on a later day.
            await in_thread(dispatcher.spool.discard, result)
        return request, result

    async def gather() -> list[tuple[Request, Result]]:
        async with task_group() as group:
            running = [group.create_task(perform(request)) for request in requests]
            for late in (await asyncio.wait(running, timeout=deadline))[1]:
                late.cancel()
        return [each.result() for each in running if not each.cancelled()]

    try:
        watch = say_what_is_awaited(dispatcher.progress, lambda: requests[0].round)
        return await race(gather(), dispatcher.serve(), watch)
    finally:
        await dispatcher.leave()
