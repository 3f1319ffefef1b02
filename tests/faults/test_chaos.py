"""Kill processes and spoil their lines at random; compare the bits.

The seed fixes the victims and the pauses, not the timing.
"""

import asyncio
import math
import random
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from support.jobs import PuppetJob
from support.processes import until
from support.proxy import Proxy

VICTIMS = ["worker", "worker", "trainer", "coordinator", "coordinator", "broker", "wiped broker"]
LINE_FAULTS = ["throttle", "reset", "black hole"]


class Chaos:
    def __init__(self, fleet, broker, lines, job, seed, longest):
        """The first line is the coordinator's, and the second the workers'."""
        self.lines, self.longest = lines, longest
        self.fleet, self.broker, self.job = fleet, broker, job
        self.random = random.Random(seed)
        self.workers = [fleet.worker(lines[1].url) for _ in range(2)]
        self.start_coordinator()

    def start_coordinator(self):
        self.run = self.fleet.run(self.job, "--broker", self.lines[0].url)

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
            self.workers[index] = self.fleet.worker(self.lines[1].url)
        elif victim == "trainer":
            with suppress(psutil.NoSuchProcess):
                (await until(self.workers[index].descendants))[0].kill()
        elif victim in LINE_FAULTS:
            await self.spoil(self.random.choice(self.lines), victim)
        else:
            await self.broker.kill(wipe=victim == "wiped broker")
            await self.broker.start()

    async def spoil(self, line, fault):
        if fault == "reset":
            return line.cut()
        if fault == "throttle":
            line.megabits = 0.1
        else:
            line.flowing.clear()
        await asyncio.sleep(self.random.uniform(0, self.longest))
        line.megabits = math.inf
        return line.flowing.set()


@pytest.mark.parametrize(
    ("repeats", "longest", "seed"),
    [(1, 3, 0), pytest.param(8, 30, 1, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])],
)
async def test_random_faults_change_no_bit(tmp_path, fleet, repeats, longest, seed):
    job = PuppetJob(tmp_path, [20, 33, 12, 25, 17], rounds=70 * repeats, round={"fraction": 0.8})
    job.change(train={"optimizer": "adam", "keep_optimizer_state": True}, data={"test": "test.npz"})
    for client in range(5):
        job.tell(client, "sleep 0.03")
    broker, victims = await fleet.broker(), (VICTIMS + LINE_FAULTS) * repeats
    async with Proxy(broker.url) as first, Proxy(broker.url) as second:
        chaos = Chaos(fleet, broker, [first, second], job, seed, longest)
        chaos.random.shuffle(victims)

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
