"""Telling what a run is waiting for."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

import structlog

from fedq_coordinator.dispatch.dispatcher import Dispatcher

log = structlog.get_logger()

_WATCH_SECONDS = 1
_REMINDER_SECONDS = 60


async def say_what_is_awaited(dispatcher: Dispatcher, round_number: Callable[[], int]) -> NoReturn:
    said, said_at = None, 0.0
    while True:
        await asyncio.sleep(_WATCH_SECONDS)
        obstacle = dispatcher.obstacle()
        if obstacle and (obstacle != said or time.monotonic() - said_at > _REMINDER_SECONDS):
            log.info(obstacle, round=round_number())
            said_at = time.monotonic()
        said = obstacle
