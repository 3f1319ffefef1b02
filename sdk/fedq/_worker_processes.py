"""Workers in child processes: started, replaced when they stop, and drained together."""

import asyncio
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress

import structlog

from fedq_common.concurrency import task_group, within
from fedq_common.errors import InvalidInput, RunFailed
from fedq_common.startup import environment_for_children
from fedq_protos.names import MAX_WORKER_NAME
from fedq_worker.stats import HasStats, WorkerStats

log = structlog.get_logger()

_STOP_SECONDS = 10
_START_ATTEMPTS = 3
_INVALID_INPUT = 2  # The exit status of a worker that would fail again.


class WorkerProcess:
    """`fedq worker` with these options, tied to this process by a socket, its lifeline."""

    def __init__(self, url: str, options: Sequence[str]) -> None:
        self.warm = asyncio.Event()
        self._command = [sys.executable, "-P", "-m", "fedq", "worker", "--lifeline", *options]
        # Not an argument, which every user of the machine could read.
        self._environment = environment_for_children() | {"FEDQ_BROKER": url}
        self._lifeline: asyncio.StreamWriter | None = None
        self._drains = 0
        self._stats: WorkerStats | None = None
        self._is_up = False

    def stats(self) -> WorkerStats | None:
        """As it last told them, but for what this process knows sooner."""
        why = "draining" if self._drains else None if self._is_up else "it is being replaced"
        if self._stats and why:
            return self._stats.model_copy(update={"why_unready": why})
        return self._stats

    def drain(self) -> None:
        """As a SIGTERM does, but safe while the worker is still starting."""
        self._drains += 1
        if self._lifeline:
            self._lifeline.write(b"\n")

    async def keep_running(self) -> None:
        """Returns only after `drain`."""
        failed_starts = 0
        while failed_starts < _START_ATTEMPTS:
            failed_starts = 0 if await self._run_once() else failed_starts + 1
            if self._drains:
                return
            log.warning("a worker stopped; starting another")
        raise RunFailed("workers keep stopping as they start; their output above says why")

    async def _run_once(self) -> bool:
        """Whether the worker got as far as being warm."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *self._command, stdin=theirs.fileno(), env=self._environment, start_new_session=True
            )
        inbound, self._lifeline = await asyncio.open_unix_connection(sock=ours)
        self._lifeline.write(b"\n" * self._drains)
        try:
            with suppress(ConnectionError):  # It ended with a drain unread.
                while (line := await inbound.readline()).endswith(b"\n"):
                    self._stats, self._is_up = WorkerStats.model_validate_json(line), True
                    self.warm.set()
            if await process.wait() == _INVALID_INPUT and not self.warm.is_set():
                raise InvalidInput("a worker cannot start, for the reason above")
            return self._is_up
        finally:
            self._is_up = False
            self._lifeline.close()
            self._lifeline = None
            with suppress(TimeoutError):
                await within(_STOP_SECONDS, process.wait())
            with suppress(ProcessLookupError):
                process.kill()


async def serve_on_each(
    devices: Sequence[str],
    name: str | None,
    url: str,
    options: Sequence[str],
    watched: list[HasStats],
) -> None:
    """A worker on each device, until a signal has drained them all."""

    def options_for(device: str) -> list[str]:
        named = [f"--name={name[: MAX_WORKER_NAME - len(device) - 1]}/{device}"] if name else []
        return [f"--device={device}", *named, *options]

    workers = [WorkerProcess(url, options_for(device)) for device in devices]
    watched += workers

    def drain() -> None:
        for worker in workers:
            worker.drain()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, drain)
    log.info("starting a worker on each device", devices=list(devices))
    async with task_group() as group:
        for worker in workers:
            group.create_task(worker.keep_running())
