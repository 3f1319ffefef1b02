"""A worker that speaks the protocol but trains nothing, to hand a coordinator chosen results."""

import asyncio
import hashlib
from contextlib import ExitStack

from safetensors.torch import load, save

from fedq_common.concurrency import race
from fedq_common.data.batches import examples_in
from fedq_common.transport.memory import MemoryTransport
from fedq_coordinator.engine import Engine
from fedq_protos.names import POOL, Blob
from fedq_protos.reports import ClientOutcome, Result, TrainOutcome, Upload, UploadChunk
from fedq_protos.tasks import Task
from fedq_protos.wire import decode, encode


class Turn:
    """One delivered task."""

    def __init__(self, job, link, task, worker="stand-in"):
        self.job, self.link, self.task, self.worker = job, link, task, worker
        self.client = task.clients[0] if task.clients else None

    @property
    def weights(self):
        return load((self.job.out / "state" / "blobs" / self.task.weights.sha256).read_bytes())

    async def send(self, kind, **fields):
        message = kind(task=self.task.id, worker=self.worker, **fields)
        await self.link.send(self.task.inbox, encode(message))

    async def upload(self, content):
        await self.send(UploadChunk, upload="update", position=0, data=content)
        blob = Blob(sha256=hashlib.sha256(content).hexdigest(), size=len(content))
        return Upload(id="update", blob=blob)

    async def finish(self, update, loss=1.0, examples=None):
        if examples is None:
            examples = examples_in(self.task.work.clients[0])
        outcome = ClientOutcome(client=self.client, examples=examples, loss_sum=loss * examples)
        await self.send(Result, outcome=TrainOutcome(clients=[outcome], update=update, seconds=9))

    async def answer(self, tensors, **outcome):
        await self.finish(await self.upload(save(tensors)), **outcome)


async def run_against(job, play, patience=None, transport=None):
    """Run the job's real coordinator, with `await play(turn)` in place of a worker."""
    transport = transport or MemoryTransport()

    async def serve():
        link = await transport.worker_link(POOL)
        try:
            while True:
                delivery = await link.next_task()
                await play(Turn(job, link, decode(delivery.body, Task)))
                await delivery.ack()
                await asyncio.sleep(0)
        finally:
            await link.close()

    with ExitStack() as resources:
        run = await job.stored_run(resources)
        await race(Engine(run, transport, job.out, patience).execute(), serve())
    return job
