"""No error hides a cancellation, and no cancellation is made up."""

import asyncio
from contextlib import suppress

import pytest

from fedq_common.concurrency import for_each, race, within


async def fail_on(event):
    await event.wait()
    raise KeyError


async def fail_when_cancelled():
    try:
        await asyncio.Event().wait()
    finally:
        raise KeyError


WAITS = {
    "race": lambda event: race(fail_on(event), asyncio.Event().wait()),
    "for_each": lambda event: for_each([event] * 2, fail_on, at_once=2),
    "within": lambda event: within(600, event.wait()),
    "clean-up": lambda event: race(event.wait(), fail_when_cancelled()),
}


@pytest.mark.parametrize("turns", range(8))
@pytest.mark.parametrize("name", WAITS)
async def test_a_cancellation_at_any_moment_ends_the_task(name, turns):
    async def carry_on():
        with suppress(KeyError):
            await WAITS[name](event)
        await the_end.wait()

    event, the_end = asyncio.Event(), asyncio.Event()
    task = asyncio.create_task(carry_on())
    for turn in range(5 + turns):
        if turn == 4:
            event.set()
        await asyncio.sleep(0)

    task.cancel()
    the_end.set()

    await asyncio.wait([task])
    assert task.cancelled()


@pytest.mark.parametrize("name", ["race", "for_each", "clean-up"])
async def test_an_error_alone_is_raised_as_it_is(name):
    (event := asyncio.Event()).set()

    with pytest.raises(KeyError):
        await WAITS[name](event)

    assert not asyncio.current_task().cancelling()
