"""Ways to run coroutines side by side in which no failure goes unseen."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from contextvars import copy_context
from functools import partial
from typing import Any, ParamSpec, TypeVar

Value = TypeVar("Value")
Arguments = ParamSpec("Arguments")

_BYTES_WORTH_A_THREAD = 2**19


class _Group(asyncio.TaskGroup):
    def __init__(self) -> None:
        super().__init__()
        self.running: set[asyncio.Task[Any]] = set()

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        self.running.add(task := super().create_task(coro, **options))
        task.add_done_callback(self.running.discard)
        return task


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A TaskGroup that raises its first error as it is, and never in place of a cancellation.

    A caller that handled such an error would go on, and whoever cancelled it would wait for ever.
    """
    caller = asyncio.current_task()
    assert caller
    cancellations = caller.cancelling()
    try:
        async with _Group() as group:
            yield group
            # In here, since before Python 3.13 a group that waits as it exits miscounts them.
            while group.running:
                await asyncio.wait(group.running)
    except BaseExceptionGroup as errors:
        if caller.cancelling() > cancellations:
            raise asyncio.CancelledError from errors
        first = errors.exceptions[0]
        raise first from first.__cause__


async def within(seconds: float | None, work: Awaitable[Value]) -> Value:
    """As asyncio.wait_for, which in Python 3.11 loses a cancellation if the work ends just then."""
    async with asyncio.timeout(seconds):
        return await work


async def race(*contenders: Coroutine[Any, Any, Value]) -> Value:
    """The result or error of the first to end. The others are cancelled and awaited."""
    async with task_group() as group:
        tasks = [group.create_task(contender) for contender in contenders]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
    return next(task for task in tasks if task in done).result()


async def for_each(
    items: Sequence[Value], act: Callable[[Value], Awaitable[object]], *, at_once: int
) -> None:
    """The first error cancels the rest."""
    waiting = iter(items)

    async def keep_acting() -> None:
        for item in waiting:
            await act(item)

    async with task_group() as group:
        for _ in range(min(at_once, len(items))):
            group.create_task(keep_acting())


async def in_thread(
    function: Callable[Arguments, Value], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Value:
    """Like asyncio.to_thread, but a cancelled caller waits, so clean-up never overlaps the work."""
    call = partial(function, *args, **kwargs)
    work = asyncio.get_running_loop().run_in_executor(None, copy_context().run, call)
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        await asyncio.gather(work, return_exceptions=True)
        raise


async def in_thread_if_large(
    size: int,
    function: Callable[Arguments, Value],
    *args: Arguments.args,
    **kwargs: Arguments.kwargs,
) -> Value:
    """For reading, writing or hashing so many bytes. A few take less time than the handover."""
    if size > _BYTES_WORTH_A_THREAD:
        return await in_thread(function, *args, **kwargs)
    return function(*args, **kwargs)
