"""One worker for each of many private sites, in one process without torch.

Each has its own connections and says all that a real worker says, but in place of training it
adds 1 to each weight.

python stand_ins.py FEATURES SITE...    with the broker's URL in FEDQ_BROKER
"""

import asyncio
import os
import secrets
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import structlog
from safetensors.numpy import load, save

from fedq_common.concurrency import race, task_group
from fedq_common.files import blob_of
from fedq_common.logs import configure_logs
from fedq_common.transport.interface import WorkerLink
from fedq_common.transport.rabbit import RabbitTransport
from fedq_common.transport.reconnect import Reconnector, until_lost
from fedq_protos.data import Layout
from fedq_protos.forms import PolicyReport
from fedq_protos.reports import Claim, ClientOutcome, Environment, Result, TrainOutcome, Upload
from fedq_protos.surveys import Column, Profile, Survey, SurveyOutcome
from fedq_protos.tasks import UPDATE_UPLOAD, Enclosure, Task
from fedq_protos.wire import decode, peek
from fedq_worker.blob_store import BlobStoreAccess
from fedq_worker.task_session import Dropped, TaskSession
from fedq_worker.transfers import Download, LinkQuality, Reporting

log = structlog.get_logger()

ROWS = 4
NO_STORE = BlobStoreAccess()
ENVIRONMENT = Environment(fedq="stand-in", torch="none", device="cpu", abilities=[])


class StandIn:
    def __init__(self, outbox: Path, features: int, all_connected: asyncio.Event) -> None:
        self._id, self._outbox = secrets.token_hex(6), outbox
        self._quality = LinkQuality()
        self.connected, self._all_connected = asyncio.Event(), all_connected
        self._columns = {
            "x": Column(dtype="float32", shape=[features]),
            "y": Column(dtype="int64", shape=[]),
        }

    async def serve(self, link: WorkerLink) -> None:
        """Until the link is lost, which also happens to one who reads a queue as it is born."""

        async def same_link() -> WorkerLink:
            return link

        self.connected.set()
        await self._all_connected.wait()
        await race(until_lost(link), self._work(link, same_link))

    async def _work(self, link: WorkerLink, relink: Callable[[], Awaitable[WorkerLink]]) -> None:
        while True:
            delivery = await link.next_task()
            task = decode(delivery.body, Task, Survey)
            session = TaskSession(task, self._id, link, relink)
            enclosure = peek(delivery.body, Enclosure)
            claim = Claim(
                task=task.id,
                worker=self._id,
                redelivered=delivery.redelivered,
                environment=ENVIRONMENT,
                takes=self._quality.down.enclosable,
            )
            session.intend(claim, may_enclose=enclosure.may_start)
            with suppress(Dropped):
                if delivery.redelivered or not enclosure.may_start:
                    await session.claimed()
                log.info("task started", **task.log_fields())
                await race(self._perform(task, enclosure, session), session.keep_alive())
            await delivery.ack()

    async def _perform(self, task: Task | Survey, given: Enclosure, session: TaskSession) -> None:
        outcome = (
            self._survey(task)
            if isinstance(task, Survey)
            else await self._train(task, given, session)
        )
        await Reporting(session, self._quality.up, NO_STORE, self._outbox).send(
            Result(task=task.id, worker=self._id, outcome=outcome)
        )

    def _survey(self, survey: Survey) -> SurveyOutcome:
        return SurveyOutcome(
            terms=PolicyReport(models=["recipe"], allow=["tiny:linear"], operators=[]),
            datasets=[survey.dataset],
            profile=Profile(
                rows={"train": [ROWS]}, columns=self._columns, layout=Layout(), divide_by=1
            ),
        )

    async def _train(self, task: Task, given: Enclosure, session: TaskSession) -> TrainOutcome:
        if (weights := given.enclosed.get(task.weights.sha256)) is None:
            (fetched := self._outbox / "weights").unlink(missing_ok=True)
            await Download(session, self._quality, NO_STORE, task.weights, fetched).complete()
            weights = fetched.read_bytes()
        moved = {name: value + 1 for name, value in load(weights).items()}
        (update := self._outbox / UPDATE_UPLOAD).write_bytes(save(moved))
        return TrainOutcome(
            clients=[ClientOutcome(client=task.clients[0], examples=ROWS, loss_sum=0)],
            update=Upload(id=UPDATE_UPLOAD, blob=blob_of(update)),
            seconds=0,
        )


async def serve(url: str, features: int, sites: list[str], folder: Path) -> None:
    transport, all_connected = RabbitTransport(url), asyncio.Event()
    async with task_group() as serving:
        for site in sites:
            (outbox := folder / site).mkdir()
            stand_in = StandIn(outbox, features, all_connected)
            reconnector = Reconnector(transport.address, partial(transport.worker_link, site))
            serving.create_task(reconnector.forever(stand_in.serve))
            await stand_in.connected.wait()
        all_connected.set()
        log.info("ready")


if __name__ == "__main__":
    configure_logs("info")
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        asyncio.run(serve(os.environ["FEDQ_BROKER"], int(sys.argv[1]), sys.argv[2:], Path(scratch)))
