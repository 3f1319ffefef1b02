"""Keeping a warm trainer, and replacing it after a crash or a hang."""

import asyncio
import signal
import socket
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import Protocol

import structlog

from fedq_common.audit import LedgerState
from fedq_common.concurrency import in_thread, within
from fedq_common.errors import InvalidInput, RunFailed
from fedq_common.startup import environment_for_children
from fedq_protos.reports import Environment, Failed, Outcome
from fedq_protos.tasks import Patch
from fedq_protos.wire import AnyMessage, decode
from fedq_worker.tiers import Fallbacks, below
from fedq_worker.trainer_protocol import (
    LENGTH,
    AnyRequest,
    Cancel,
    CheckFailed,
    Checking,
    Done,
    GpuMemory,
    Order,
    Pulse,
    Ready,
    Rebuild,
    Setup,
    Tier,
    Unusable,
    frame,
)

log = structlog.get_logger()

_CANCEL_SECONDS = 2
_REBUILD_SECONDS = 600
_START_ATTEMPTS = 3
_START_SECONDS = 300
# The first stage also loads CUDA's libraries, perhaps from a slow disk.
_CHECK_SECONDS: dict[Tier, float] = {"eager": 180, "graph": 60, "lanes": 60}


class _Host(Protocol):
    async def start(self, connection: socket.socket) -> None: ...

    async def stop(self) -> str:
        """End the trainer, and say how it ended."""


class _Process:
    async def start(self, connection: socket.socket) -> None:
        with connection:
            # Its own session keeps Ctrl-C for the worker, which decides what becomes of the task.
            self._process = await asyncio.create_subprocess_exec(
                *(
                    sys.executable,
                    "-P",
                    "-m",
                    "fedq_worker.trainer",
                    str(connection.fileno()),
                    *sys.path,
                ),
                stdin=asyncio.subprocess.DEVNULL,
                env=environment_for_children(),
                pass_fds=[connection.fileno()],
                start_new_session=True,
            )

    async def stop(self) -> str:
        with suppress(TimeoutError):  # One that is already dying should tell its own cause.
            await within(0.2, self._process.wait())
        with suppress(ProcessLookupError):
            self._process.kill()
        status = await self._process.wait()
        return f"exit status {status}" if status >= 0 else signal.strsignal(-status) or "a signal"


class _Thread:
    """Cannot be killed: a hung one is left behind, and ends at its next step if it wakes."""

    @property
    def is_left_behind(self) -> bool:
        return self._thread.is_alive()

    async def start(self, connection: socket.socket) -> None:
        from fedq_worker.trainer.serve import serve  # A worker process never imports torch.

        work = partial(serve, connection, own_process=False)
        self._thread = threading.Thread(target=work, name="trainer", daemon=True)
        self._thread.start()

    async def stop(self) -> str:
        await in_thread(self._thread.join, _CANCEL_SECONDS)
        return "its thread ended"


class _FailedCheck(Exception):
    def __init__(self, stage: Checking, reason: str) -> None:
        self.stage, self.reason = stage, reason


class Supervisor:
    """Owns one trainer at a time, and what its forerunners have taught about their device."""

    def __init__(self, setup: Setup, *, in_process: bool) -> None:
        self._setup = setup
        self._host: _Host = _Thread() if in_process else _Process()
        self._writer: asyncio.StreamWriter | None = None
        self._inbound = asyncio.StreamReader()
        self._length = 0
        self._busy = False
        self._environment: Environment | None = None  # Set only once the trainer is ready.
        self._fallbacks = Fallbacks()
        self.memory: GpuMemory | None = None
        # As the last task left it, if that was charged and the site keeps an audit log.
        self.ledger: LedgerState | None = None
        # Why the trainer has a lower tier than was asked for, or the CPU.
        self.failed_checks: list[str] = []

    @property
    def is_warm(self) -> bool:
        return self._environment is not None

    async def ready(self) -> Environment:
        """Make sure that a trainer is running and idle."""
        if self._busy:
            await self._cancel()
        if self._inbound.at_eof() or not self._environment:
            await self.stop()
        attempts = 0
        while self._environment is None:
            try:
                await self._start()
                continue
            except _FailedCheck as failure:
                await self.stop()
                if not self._setup.is_proven:
                    self._settle_for_less(failure.stage, failure.reason)
                    continue
                cause = f"{failure.stage.device} no longer works: {failure.reason}"
            except (EOFError, ConnectionError, TimeoutError):
                cause = await self.stop()
            if (attempts := attempts + 1) == _START_ATTEMPTS:
                raise RunFailed(f"the trainer does not start: {cause}")
        return self._environment

    async def _start(self) -> None:
        ours, theirs = socket.socketpair()
        await self._host.start(theirs)
        self._inbound, self._writer = await asyncio.open_unix_connection(sock=ours)
        self._writer.write(frame(self._setup))
        async with asyncio.timeout(_START_SECONDS):
            answer: Checking | Ready | Unusable = await self._receive(Checking, Ready, Unusable)
        while isinstance(answer, Checking):
            answer = await self._end_of(answer)
        if isinstance(answer, Unusable):
            raise InvalidInput(answer.reason)
        earned = {"device": answer.device, "tier": answer.tier, "is_proven": True}
        self._setup = self._setup.model_copy(update=earned)
        self._environment, self.memory = answer.environment, answer.memory

    async def _end_of(self, stage: Checking) -> Checking | Ready:
        answer: Checking | Ready | CheckFailed
        try:
            async with asyncio.timeout(patience := _CHECK_SECONDS[stage.tier]):
                answer = await self._receive(Checking, Ready, CheckFailed)
        except TimeoutError:
            raise _FailedCheck(stage, f"it hung for {patience:g} s") from None
        except (EOFError, ConnectionError):
            raise _FailedCheck(stage, f"the trainer process died: {await self.stop()}") from None
        if isinstance(answer, CheckFailed):
            raise _FailedCheck(stage, answer.reason)
        return answer

    def _settle_for_less(self, stage: Checking, reason: str) -> None:
        if stage.tier != "eager":
            cause = f"{stage.device} failed the check of the tier {stage.tier}: {reason}"
            log.warning("training at a lower tier, which is slower", reason=cause)
            self._setup = self._setup.model_copy(update={"tier": below(stage.tier)})
        else:
            cause = f"{stage.device} cannot be used: {reason} ({stage.versions})"
            if not self._setup.device.startswith("auto"):
                raise InvalidInput(f"{cause}; mend that, or use --device cpu")
            log.warning("training on the CPU", reason=cause)
            self._setup = self._setup.model_copy(update={"device": "cpu"})
        self.failed_checks.append(cause)

    async def perform(self, task: AnyRequest) -> Outcome:
        """Whatever fails at a fast tier is done again at the next, in a new trainer."""
        await self.ready()
        tier, *lower = self._fallbacks.to_try(task, self._setup.tier)
        outcome = await self._perform_at(tier, task)
        # fedq's own refusals of an input have no traceback, and leave the trainer running.
        while lower and isinstance(outcome, Failed) and (outcome.traceback or not self.is_warm):
            tier = lower.pop(0)
            log.warning("trying the task at a lower tier", tier=tier, reason=outcome.reason)
            await self.stop()
            if not isinstance(outcome := await self._perform_at(tier, task), Failed):
                self._fallbacks.keep(task.run, tier)
        return outcome

    async def _perform_at(self, tier: Tier, task: AnyRequest) -> Outcome:
        outcome = await self._order(Order(task=task, tier=tier), task.stall_timeout)
        assert outcome
        return outcome

    async def rebuild(self, patch: Patch) -> bool:
        return await self._order(Rebuild(patch=patch), _REBUILD_SECONDS) is None

    async def _order(self, order: Order | Rebuild, patience: float) -> Outcome | None:
        await self.ready()
        assert self._writer
        self._writer.write(frame(order))
        self._busy, self.ledger = True, None
        try:
            return await self._outcome(patience)
        except TimeoutError:
            await self.stop()
            reason = f"training hung: no step ended in {patience:g} s (stall_timeout)"
            return Failed(reason=reason, cause="crash", hung=True)
        except (EOFError, ConnectionError):
            return Failed(reason=f"the trainer process died: {await self.stop()}", cause="crash")

    async def _outcome(self, patience: float) -> Outcome | None:
        while True:
            async with asyncio.timeout(patience):
                news: Pulse | Done = await self._receive(Pulse, Done)
            self.memory = news.memory
            if isinstance(news, Done):
                self._busy, self.ledger = False, news.ledger
                if news.spent:
                    await self.stop()
                    self._host = _Process()  # A new thread would inherit the device's state.
                return news.outcome

    async def _cancel(self) -> None:
        assert self._writer
        self._writer.write(frame(Cancel()))
        try:
            await self._outcome(patience=_CANCEL_SECONDS)
        except (TimeoutError, EOFError, ConnectionError):
            log.info("replacing a trainer that did not stop when asked")
            await self.stop()

    async def _receive(self, *kinds: type[AnyMessage]) -> AnyMessage:
        # Kept across a cancellation between the two reads, which would otherwise lose our place.
        if not self._length:
            (self._length,) = LENGTH.unpack(await self._inbound.readexactly(LENGTH.size))
        body = await self._inbound.readexactly(self._length)
        self._length = 0
        return decode(body, *kinds)

    async def stop(self) -> str:
        writer, self._writer, self._busy, self._length = self._writer, None, False, 0
        self._environment = self.memory = None
        if writer is None:
            return "it was not running"
        writer.close()
        ending = await self._host.stop()
        if isinstance(self._host, _Thread) and self._host.is_left_behind:
            # It could wake and draw from the random generators of any thread that followed it.
            self._host = _Process()
        return ending
