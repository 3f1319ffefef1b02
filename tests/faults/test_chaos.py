"""Kill at random; compare the bits. The seed fixes the victims and the pauses, not the timing."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from support.jobs import PuppetJob
from support.processes import until

VICTIMS = ["worker", "worker", "trainer", "coordinator", "coordinator", "broker", "wiped broker"]


class Chaos:
    def __init__(self, fleet, broker, job, seed):
        self.fleet, self.broker, self.job = fleet, broker, job
        self.random = random.Random(seed)
        self.workers = [fleet.worker(broker.url) for _ in range(2)]
        self.start_coordinator()

    def start_coordinator(self):
        self.run = self.fleet.run(self.job, "--broker", self.broker.url)

    def steps_taken(self):
        steps = self.job.stage / "steps"
        return steps.stat().st_size if steps.exists() else 0

    async def let_it_work(self):
        """Each kill should hit a system that is moving, at any point of a round."""
        before = self.steps_taken()
        await until(lambda: self.steps_taken() > before or self.run.has_ended())
        await asyncio.sleep(self.random.uniform(0, 0.7))
        assert not self.run.has_ended(), self.run.stderr[-3000:]

    async def kill(self, victim):
        index = self.random.randrange(len(self.workers))
        if victim == "coordinator":
            self.run.kill()
            self.start_coordinator()
        elif victim == "worker":
            self.workers[index].kill()
            self.workers[index] = self.fleet.worker(self.broker.url)
        elif victim == "trainer":
            with suppress(psutil.NoSuchProcess):
                (await until(self.workers[index].descendants))[0].kill()
        else:
            await self.broker.kill(wipe=victim == "wiped broker")
            await self.broker.start()


@pytest.mark.parametrize(
    ("kills", "seed"),
    [(7, 0), pytest.param(105, 1, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])],
)
async def test_random_kills_change_no_bit(tmp_path, fleet, kills, seed):
    job = PuppetJob(tmp_path, [20, 33, 12, 25, 17], rounds=10 * kills, round={"fraction": 0.8})
    job.change(train={"optimizer": "adam", "keep_optimizer_state": True}, data={"test": "test.npz"})
    for client in range(5):
        job.tell(client, "sleep 0.03")
    chaos = Chaos(fleet, await fleet.broker(), job, seed)
    victims = chaos.random.sample(VICTIMS * (kills // len(VICTIMS)), kills)

    for victim in victims:
        await chaos.let_it_work()
        await chaos.kill(victim)
    rounds_under_fire = len(job.history)
    for client in range(5):
        job.tell(client, "")
    await chaos.run.succeeds(1000)

    assert job.bits == await job.unbroken()
    assert not any(worker.has_ended() for worker in chaos.workers)
    assert chaos.broker.queues() == ["tasks.pool"]
    print(f"{dict(Counter(victims))} within the first {rounds_under_fire} rounds: same bits")
