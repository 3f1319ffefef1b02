"""Seeded schedules of faults. To run many: PYTHONPATH=tests python -m simulation.faults FIRST STOP

A seed that fails does so again, step for step, when it is run alone.
"""

import asyncio
import hashlib
import sys
import tempfile
import time
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from fedq._audit import verified_head
from simulation.scenarios import SCENARIOS
from simulation.world import Reference, simulated

_FAULTS_A_RUN = 60
# Once the faults have stopped.
_SECONDS_TO_END = 400
_LONGEST = {"duplicates": 10, "reorder": 10, "delay": 10, "throttle": 15, "trainer crash": 3}
_KINDS = [*_LONGEST, *["kill", "reset", "partition"] * 2, "broker restart", "broker wipe"]


class Outcome(NamedTuple):
    faults: Counter
    # Runs that failed, with a task set aside, and were resumed.
    failures: list
    # Of everything that was logged, and when the run ended.
    trace: str


async def _inflict(world, fault, machine):
    random = world.random
    if fault == "kill":
        await machine.kill(random.uniform(0, 6))
    elif fault == "reset":
        await machine.line.reset()
    elif fault == "partition":
        machine.line.suffer(fault, random.choice([2, 12, 45]) * random.random())
    elif fault in _LONGEST:
        machine.line.suffer(fault, random.uniform(0, _LONGEST[fault]))
    else:
        world.broker.back_at = time.monotonic() + random.uniform(0, 8)
        for each in (world.coordinator, *world.workers):
            await each.line.reset()
        if fault == "broker wipe":
            world.broker.wipe()


async def _schedule(world, faults):
    random, pause = world.random, world.random.choice([0.5, 2, 5])
    for _ in range(_FAULTS_A_RUN):
        await asyncio.sleep(random.expovariate(1 / pause))
        machine = world.coordinator if random.random() < 0.35 else random.choice(world.workers)
        faults[fault := random.choice(_KINDS)] += 1
        await _inflict(world, fault, machine)
    await asyncio.sleep(_SECONDS_TO_END)
    raise AssertionError(f"the run never ends: {world.engine.dispatcher.progress.obstacle()}")


@cache
def _reference(folder, scenario):
    return Reference(scenario(folder / scenario.__name__))


def simulate(folder, seed):
    reference, faults = _reference(folder, SCENARIOS[seed % len(SCENARIOS)]), Counter()
    options = {"workers": 1 + seed % 7 % 3, "has_streams": seed % 5 > 0}
    with simulated(reference, seed, **options) as (world, run):
        try:
            run(_schedule(world, faults))
            assert reference.job.bits == reference.bits, "the run has other bits"
            for site in (each for each in reference.sites if "key" in each.keys):
                assert verified_head(site.file, None, []).n
        except Exception as error:
            error.add_note("\n".join([*map(str, world.logs[-25:]), f"with the seed {seed}"]))
            raise
        told = [(each["event"], each.get("reason")) for each in world.logs], time.monotonic()
    return Outcome(faults, world.failures, hashlib.sha256(repr(told).encode()).hexdigest()[:12])


if __name__ == "__main__":
    torch.set_num_threads(1)
    in_all = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(int(sys.argv[1]), int(sys.argv[2])):
            in_all += (outcome := simulate(Path(scratch), seed)).faults
            print("seed", seed, outcome.trace, *outcome.failures, flush=True)
    print(f"{in_all.total()} faults, and the same bits: {dict(in_all)}")
