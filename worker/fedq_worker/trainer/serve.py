"""The trainer's side of the socket: one order at a time, with a pulse after each step."""

import os
import queue
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version

import structlog
import torch

from fedq_common.code import Unavailable
from fedq_common.errors import InvalidInput, one_line, users_traceback, with_notes
from fedq_common.forms.likeness import installed_versions
from fedq_common.logs import configure_logs
from fedq_common.startup import keep_freed_memory
from fedq_protos.reports import Environment, Failed, Outcome
from fedq_protos.tasks import Task
from fedq_protos.wire import Message, decode
from fedq_worker.trainer import self_check
from fedq_worker.trainer.executor import ABILITIES, Executor
from fedq_worker.trainer.privacy.limits import needs_cpu
from fedq_worker.trainer.pytorch import devices
from fedq_worker.trainer.pytorch.device_choice import choose_device, require_lanes
from fedq_worker.trainer_protocol import (
    LENGTH,
    Cancel,
    CheckFailed,
    Done,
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

_ACTIVATION_BYTES = 31 * 2**20
_PULSE_SECONDS = 0.1
_REASON_CHARACTERS = 2_000
_TRACEBACK_CHARACTERS = 20_000


class _Cancelled(BaseException):
    """Not an Exception, so that the user's code cannot swallow it."""


class _Connection:
    """Listens in a thread of its own, to hear a Cancel or the worker's death in mid-task."""

    def __init__(self, connection: socket.socket, own_process: bool) -> None:
        self._socket = connection
        self._own_process = own_process
        self._cancelled = False
        self._last_pulse = 0.0
        self.received: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with suppress(OSError), self._socket.makefile("rb") as inbound:
            while length := inbound.read(LENGTH.size):
                message = decode(
                    inbound.read(*LENGTH.unpack(length)), Setup, Order, Rebuild, Cancel
                )
                self._cancelled = isinstance(message, Cancel)
                if not self._cancelled:
                    self.received.put(message)
        self._cancelled = True
        self.received.put(None)
        if self._own_process:
            os._exit(0)  # Even if the step under way would never end.

    def send(self, message: Message) -> None:
        with suppress(ConnectionError):
            self._socket.sendall(frame(message))

    def send_last(self, message: Message) -> None:
        """A process then ends at once: with CUDA broken, even freeing a tensor can abort it."""
        self.send(message)
        if self._own_process:
            os._exit(1)

    def pulse(self, device: torch.device) -> None:
        if self._cancelled:
            raise _Cancelled
        if (now := time.monotonic()) - self._last_pulse > _PULSE_SECONDS:
            self._last_pulse = now
            self.send(Pulse(memory=devices.gpu_memory(device)))


def serve(worker: socket.socket, *, own_process: bool) -> None:
    keep_freed_memory(_ACTIVATION_BYTES)
    with worker:
        connection = _Connection(worker, own_process)
        if not isinstance(setup := connection.received.get(), Setup):
            return None
        if own_process:
            configure_logs("error")  # The self-check's tasks are nobody's.
        try:
            device = choose_device(setup.device)
            require_lanes(device, setup.lanes)
        except InvalidInput as error:
            return connection.send(Unusable(reason=str(error)))
        tier: Tier = "eager"
        try:
            if device.type == "cuda":
                tier = self_check.earn_tier(setup, device, announce=connection.send)
        except (Exception, devices.DeviceLost) as error:
            reason = str(error).strip().partition("\n")[0] or one_line(error)
            return connection.send_last(CheckFailed(reason=_sendable(reason)))
        devices.open_device(device)
        if own_process:
            configure_logs(setup.log_level)
        sys.path[:0] = setup.import_folders
        connection.send(_ready(device, tier))
        try:
            _take_orders(connection, setup, device)
        except devices.DeviceLost as error:
            reason = _sendable(str(error))[:_REASON_CHARACTERS]
            failure = Failed(reason=reason, cause="error" if error.would_recur else "crash")
            connection.send_last(Done(outcome=failure, spent=True))
    return None


def _ready(device: torch.device, tier: Tier) -> Ready:
    environment = Environment(
        fedq=version("fedq"),
        torch=str(torch.__version__),
        device=devices.describe(device),
        abilities=sorted(ABILITIES),
        tier=tier,
        libraries=installed_versions(),
    )
    memory = devices.gpu_memory(device)
    return Ready(environment=environment, device=str(device), tier=tier, memory=memory)


def _take_orders(connection: _Connection, setup: Setup, device: torch.device) -> None:
    @cache
    def executor_on(chosen: torch.device) -> Executor:
        if chosen != device:
            log.warning("data with a privacy_limit is trained and scored on the CPU")
        return Executor(setup, chosen, partial(connection.pulse, device))

    while isinstance(order := connection.received.get(), Order | Rebuild):
        task = order.task if isinstance(order, Order) else None
        on_cpu = isinstance(task, Task) and needs_cpu(task, setup.datasets)
        outcome = _perform(executor := executor_on(devices.CPU if on_cpu else device), order)
        if isinstance(outcome, Failed):
            # Only now, with the traceback gone, can a failed step's memory be freed.
            devices.require_alive(device)
            devices.free_garbage(device)
        connection.send(
            Done(
                outcome=outcome,
                memory=devices.gpu_memory(device),
                ledger=executor.ledger_of(task) if task else None,
            )
        )


def _perform(executor: Executor, order: Order | Rebuild) -> Outcome | None:
    try:
        if isinstance(order, Rebuild):
            executor.rebuild(order.patch)
            return None
        with structlog.contextvars.bound_contextvars(**order.task.log_fields()):
            return executor.perform(order.task, order.tier)
    except _Cancelled:
        failure = Failed(reason="cancelled")
    except Unavailable as error:
        failure = Failed(reason=str(error), cause="refusal")
    except InvalidInput as error:
        log.warning("bad input", reason=with_notes(error))
        failure = Failed(reason=_sendable(str(error))[:_REASON_CHARACTERS])
    except (Exception, SystemExit) as error:
        devices.require_alive(executor.backend.device)
        executor.backend.forget()  # A model that raised in mid-step cannot be trusted again.
        failure = Failed(
            reason=_sendable(one_line(error))[:_REASON_CHARACTERS],
            traceback=_sendable(users_traceback(error))[-_TRACEBACK_CHARACTERS:],
            cause="refusal" if isinstance(error, OSError) else "error",
        )
    return failure


def _sendable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
