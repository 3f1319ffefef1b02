"""The link to a service that lives in a child process, for as long as one connection.

There its logs, thread count, random state and determinism settings cannot touch the caller's.
"""

import asyncio
import itertools
import socket
import struct
import sys
from contextlib import suppress
from subprocess import Popen, TimeoutExpired

from fedq._api.service_client import error_in
from fedq_common.errors import FedqError
from fedq_common.startup import environment_for_children
from fedq_common.transport.interface import LinkLost
from fedq_protos.service import Refusal
from fedq_protos.wire import Message, decode

# A ticket and a length. The answer to a call has the call's ticket.
_HEADER = struct.Struct("<QI")
# Says why the host is ending.
LAST_WORDS = 0
_STOP_SECONDS = 20


class HostSettings(Message):
    state: str | None
    device: str
    capture: bool
    workers: int | None
    site_files: list[str]
    import_path: list[str]
    mlflow: str | None


def frame(ticket: int, body: bytes) -> bytes:
    return _HEADER.pack(ticket, len(body)) + body


async def read_frame(inbound: asyncio.StreamReader) -> tuple[int, bytes]:
    ticket, length = _HEADER.unpack(await inbound.readexactly(_HEADER.size))
    return ticket, await inbound.readexactly(length)


class HostLink:
    """Starts the host when made. The host ends when the socket closes, however that comes."""

    def __init__(self, settings: HostSettings) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = Popen(
                [sys.executable, "-P", "-m", "fedq._api.host", settings.model_dump_json()],
                stdin=theirs.fileno(),
                env=environment_for_children(),
                start_new_session=True,  # Ctrl-C in a notebook must not end its runs.
            )
        self._tickets = itertools.count(LAST_WORDS + 1)
        self._answers: dict[int, asyncio.Future[bytes]] = {}

    async def open(self) -> "HostLink":
        inbound, self._outbound = await asyncio.open_unix_connection(sock=self._socket)
        self._listening = asyncio.create_task(self._listen(inbound))
        return self

    async def _listen(self, inbound: asyncio.StreamReader) -> FedqError:
        with suppress(EOFError, ConnectionError):
            while True:
                ticket, body = await read_frame(inbound)
                if ticket == LAST_WORDS:
                    return error_in(decode(body, Refusal))
                if answer := self._answers.pop(ticket, None):
                    answer.set_result(body)
        return FedqError("the embedded service has died; connect again")

    async def call(self, body: bytes, timeout: float) -> bytes:
        ticket = next(self._tickets)
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._answers[ticket] = answer
        try:
            if not self._listening.done():
                self._outbound.write(frame(ticket, body))
            either: list[asyncio.Future[bytes] | asyncio.Future[FedqError]]
            either = [answer, self._listening]
            await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._answers.pop(ticket, None)
        if answer.done():
            return answer.result()
        raise self._listening.result() if self._listening.done() else TimeoutError

    async def wait_lost(self) -> LinkLost:
        return LinkLost(await asyncio.shield(self._listening))

    async def close(self) -> None:
        # Not only closed: a process that the caller forked may hold a copy of the socket.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._outbound.close()
        # Blocks a loop that has nothing left to do, since no thread can start as Python exits.
        with suppress(TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()
        self._process.wait()
