"""One worker for each of many private sites, in one process without torch.

Each has its own connections and says all that a real worker says, but it answers a task with the
weights that it was given.

python stand_ins.py FEATURES SITE...    with the broker's URL in FEDQ_BROKER
"""

import asyncio
import os
import secrets
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import structlog

from fedq_common.concurrency import race, task_group
from fedq_common.logs import configure_logs
from fedq_common.transport.interface import WorkerLink
from fedq_common.transport.rabbit import RabbitTransport
from fedq_protos.data import Layout
from fedq_protos.forms import Terms
from fedq_protos.reports import UPDATE_UPLOAD, ClientOutcome, Environment, Trained, Upload
from fedq_protos.surveys import Column, Profile, Survey, Surveyed
from fedq_protos.tasks import Task
from fedq_protos.wire import decode
from fedq_worker.errand import Dropped, Errand

log = structlog.get_logger()

ROWS = 4
ENVIRONMENT = Environment(fedq="stand-in", torch="none", device="cpu", abilities=[])


class StandIn:
    def __init__(self, link: WorkerLink, outbox: Path, features: int) -> None:
        self._id, self._link, self._outbox = secrets.token_hex(6), link, outbox
        self._columns = {
            "x": Column(dtype="float32", shape=[features]),
            "y": Column(dtype="int64", shape=[]),
        }

    async def serve(self) -> None:
        while True:
            delivery = await self._link.next_task()
            task = decode(delivery.body, Task, Survey)
            errand = Errand(task, self._id, self._link, self._current_link)
            with suppress(Dropped):
                await errand.claim(ENVIRONMENT, redelivered=delivery.redelivered)
                log.info("task started", **task.log_fields())
                await race(self._perform(task, errand), errand.keep_alive())
            await delivery.ack()

    async def _current_link(self) -> WorkerLink:
        return self._link

    async def _perform(self, task: Task | Survey, errand: Errand) -> None:
        outcome = self._survey(task) if isinstance(task, Survey) else await self._echo(task, errand)
        await errand.report(outcome, self._outbox)

    def _survey(self, survey: Survey) -> Surveyed:

        return Surveyed(
            terms=Terms(models=["recipe"], allow=["tiny:linear"], operators=[]),
            datasets=[survey.dataset],
            profile=Profile(
                rows={"train": [ROWS]}, columns=self._columns, layout=Layout(), divide_by=1
            ),
        )

    async def _echo(self, task: Task, errand: Errand) -> Trained:
        await errand.fetch(task.weights, self._outbox / UPDATE_UPLOAD)
        return Trained(
            clients=[ClientOutcome(client=task.clients[0], examples=ROWS, loss_sum=0)],
            update=Upload(id=UPDATE_UPLOAD, blob=task.weights),
            seconds=0,
        )


async def serve(url: str, features: int, sites: list[str], folder: Path) -> None:
    transport = RabbitTransport(url)
    stand_ins = []
    for site in sites:
        (outbox := folder / site).mkdir()
        stand_ins.append(StandIn(await transport.worker_link(site), outbox, features))
    log.info("ready")
    async with task_group() as serving:
        for stand_in in stand_ins:
            serving.create_task(stand_in.serve())


if __name__ == "__main__":
    configure_logs("info")
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        asyncio.run(serve(os.environ["FEDQ_BROKER"], int(sys.argv[1]), sys.argv[2:], Path(scratch)))
