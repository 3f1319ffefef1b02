"""A worker's dealings with the coordinator of one task, across any number of lost links."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

from fedq_common.concurrency import task_group
from fedq_common.transport.interface import Gone, InboxFull, LinkLost, WorkerLink
from fedq_protos.reports import (
    Claim,
    ClaimReply,
    Fetch,
    HandBack,
    Heartbeat,
    Report,
    TransferProgress,
)
from fedq_protos.tasks import TaskHeader
from fedq_protos.wire import AnyMessage, BadMessage, decode, encode

Value = TypeVar("Value")

ANSWER_SECONDS = 8
_HEARTBEAT_SECONDS = 1.5
_UNCLAIMED_SECONDS = 0.1
_RETRY_SECONDS = 0.2
# After a broker restart the coordinator may need this long to declare its inbox again.
_REDECLARE_SECONDS = 15
_FULL_INBOX_SECONDS = 180


class Dropped(Exception):
    """Nobody is waiting for this task. If that is wrong, its coordinator will issue it again."""


class Unanswered(Dropped):
    def __init__(self) -> None:
        super().__init__("its coordinator does not answer")


class Closed(Dropped):
    def __init__(self) -> None:
        super().__init__("it is closed, or another worker has it")


class TaskSession:
    """Lasts for one task. If the worker dies, the broker gives that task to another."""

    def __init__(
        self,
        task: TaskHeader,
        worker: str,
        first_link: WorkerLink,
        link: Callable[[], Awaitable[WorkerLink]],
    ) -> None:
        self.header, self.inbox, self.task, self.worker = task, task.inbox, task.id, worker
        self.first_link, self._link = first_link, link
        self._heard_at = time.monotonic()
        self._gone_since: float | None = None
        self.unanswered_claim: Claim | None = None
        self.may_enclose = False
        self._claim_reply, self._claiming = ClaimReply(proceed=True), asyncio.Lock()
        # Each heartbeat tells of the transfer that is under way.
        self.transfer: Callable[[], TransferProgress | None] = lambda: None

    @property
    def is_answered(self) -> bool:
        """Lately."""
        return time.monotonic() - self._heard_at < ANSWER_SECONDS

    def intend(self, claim: Claim, *, may_enclose: bool = False) -> None:
        """It is sent once something needs its answer, or the task turns out to be a long one."""
        self.unanswered_claim, self.may_enclose = claim, may_enclose

    async def claimed(self) -> ClaimReply:
        async with self._claiming:
            if self.unanswered_claim:
                if (reply := await self._check(self.unanswered_claim)) is None:
                    raise Unanswered
                self._claim_reply, self.unanswered_claim = reply, None
        return self._claim_reply

    async def keep_alive(self) -> NoReturn:
        """Send heartbeats until the task is dropped. A silent coordinator may yet come back."""
        await asyncio.sleep(_UNCLAIMED_SECONDS if self.may_enclose else 0)
        await self.claimed()

        async def beat() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(ANSWER_SECONDS):
                    await self.heartbeat()

        async with task_group() as beating:  # A lost answer must not hold up the next heartbeat.
            while True:
                await asyncio.sleep(_HEARTBEAT_SECONDS)
                beating.create_task(beat())

    async def heartbeat(self, *, asks_what_arrived: bool = False) -> ClaimReply | None:
        """Its answer comes once the coordinator has read all that was sent before."""
        return await self._check(
            Heartbeat(
                task=self.task,
                worker=self.worker,
                transfer=self.transfer(),
                asks_what_arrived=asks_what_arrived,
            )
        )

    async def hand_back(self, link: WorkerLink) -> None:
        await link.send(self.inbox, encode(HandBack(task=self.task, worker=self.worker)))

    async def _check(self, question: Claim | Heartbeat) -> ClaimReply | None:
        try:
            reply = await self.on_any_link(lambda link: self.ask(link, question, ClaimReply))
        except (TimeoutError, BadMessage):
            return None
        if not reply.proceed:
            raise Closed
        return reply

    async def send(self, link: WorkerLink, report: Report) -> None:
        body = encode(report)
        try:
            await _when_there_is_room(lambda: link.send(self.inbox, body), _FULL_INBOX_SECONDS)
        except TimeoutError:
            raise Dropped("its coordinator's inbox stays full") from None

    async def ask(
        self,
        link: WorkerLink,
        question: Report,
        kind: type[AnyMessage],
        seconds: float = ANSWER_SECONDS,
    ) -> AnyMessage:
        body, bulk = encode(question), isinstance(question, Fetch)
        answer = await _when_there_is_room(
            lambda: link.ask(self.inbox, body, seconds, bulk=bulk), seconds
        )
        self._heard_at, self._gone_since = time.monotonic(), None
        return decode(answer, kind)

    async def on_any_link(self, action: Callable[[WorkerLink], Awaitable[Value]]) -> Value:
        while True:
            link = await self._link()
            try:
                return await action(link)
            except LinkLost:
                pass
            except Gone:
                since = self._gone_since = self._gone_since or time.monotonic()
                if link is self.first_link or time.monotonic() - since > _REDECLARE_SECONDS:
                    raise Dropped("its coordinator has left") from None
            await asyncio.sleep(_RETRY_SECONDS)


async def _when_there_is_room(post: Callable[[], Awaitable[Value]], seconds: float) -> Value:
    give_up_at = time.monotonic() + seconds
    while time.monotonic() < give_up_at:
        with suppress(InboxFull):
            return await post()
        await asyncio.sleep(_RETRY_SECONDS)
    raise TimeoutError
