"""What coordinators, workers and callers need from a broker. Bodies are opaque bytes.

A link lasts as long as one connection. After that every call raises LinkLost, and whatever was
received but not acknowledged is delivered again.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from fedq_common.blob_store.interface import BlobStore
from fedq_protos.names import Blob


class LinkLost(Exception):
    """The connection is gone or could not be made. A new link may work."""


class AccessRefused(LinkLost):
    """The broker answered, and it and we do not accept each other. Only a person can mend that."""


class AlreadyServed(LinkLost):
    """Another service takes this broker's calls."""


class Gone(Exception):
    """The inbox or stream does not exist."""


class InboxFull(Exception):
    """The coordinator has not kept up. Try again shortly."""


class QueueStats(NamedTuple):
    workers: int  # consuming the site's tasks
    queued: int  # tasks, of any coordinator, that no worker has taken
    unread: int  # messages waiting in this coordinator's inbox


class Delivery(NamedTuple):
    body: bytes
    redelivered: bool
    ack: Callable[[], Awaitable[None]]


class InboxMessage(NamedTuple):
    site: str  # vouched for by the broker, not by the sender
    body: bytes
    ack: Callable[[], Awaitable[None]]  # in the order of arrival; may take a moment to count
    reply: Callable[[bytes], Awaitable[None]]  # does nothing if no answer is awaited


class IncomingCall(NamedTuple):
    user: str | None  # vouched for by the broker, if the caller gave one
    body: bytes
    ack: Callable[[], Awaitable[None]]
    reply: Callable[[bytes], Awaitable[None]]


class Link(Protocol):
    async def wait_lost(self) -> LinkLost:
        """Wait until the link is lost, and say why."""

    async def close(self) -> None: ...


class CoordinatorLink(Link, Protocol):
    async def send_task(self, site: str, body: bytes, expiry: float | None = None) -> None:
        """After `expiry` seconds it is delivered to nobody."""

    async def queue_stats(self, site: str) -> QueueStats: ...

    async def receive(self) -> InboxMessage: ...

    async def delete_inbox(self) -> None:
        """Tell workers that this coordinator's tasks are void."""

    async def create_stream(self, name: str) -> bool:
        """False if this broker offers none."""

    async def append(self, stream: str, body: bytes) -> None: ...

    async def delete_stream(self, name: str) -> None:
        """Does nothing if there is no such stream."""


class WorkerLink(Link, Protocol):
    async def next_task(self) -> Delivery:
        """Compete for the site's tasks. No other arrives until this one is acknowledged."""

    async def send(self, inbox: str, body: bytes) -> None:
        """Return once the message is safe with the broker. May raise Gone or InboxFull."""

    async def ask(self, inbox: str, body: bytes, timeout: float, *, bulk: bool = False) -> bytes:
        """Send a message and return its answer. May raise Gone, InboxFull or TimeoutError.

        No other answer waits behind those to `bulk` questions.
        """

    def read_stream(self, name: str) -> AsyncGenerator[bytes, None]:
        """Every entry from the first, waiting for more until the stream is Gone."""


class ServiceLink(Link, Protocol):
    async def next_call(self) -> IncomingCall: ...


class CallerLink(Link, Protocol):
    async def call(self, body: bytes, timeout: float) -> bytes:
        """The service's answer. A call waits for an absent service, but not past its timeout.

        May raise InboxFull or TimeoutError, and Gone if there has never been a service.
        """


class Transport(Protocol):
    @property
    def address(self) -> str:
        """For people. Never includes a password."""

    @property
    def blob_store(self) -> BlobStore | None:
        """A second way for the pool's large blobs."""

    @property
    def shard_finders(self) -> dict[str, Callable[[Blob], Path]] | None:
        """Where workers share their coordinators' process, so that no shard need be copied.

        By inbox, what a worker calls as it takes one, to learn where its file is.
        """

    async def coordinator_link(self, inbox: str, sites: list[str]) -> CoordinatorLink:
        """Connect, and declare the inbox and whatever the sites need."""

    async def worker_link(self, site: str) -> WorkerLink: ...

    async def service_link(self) -> ServiceLink:
        """Become the one receiver of calls, or raise AlreadyServed."""

    async def caller_link(self) -> CallerLink: ...
