"""The jobs of the scale benchmark, and the workers that serve each."""

import json
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tiny
from meter import Costs, measure

from support.processes import Broker, Command, Fleet

HERE = Path(__file__).parent
ROWS = 4
POOL_WORKERS = 2
SLEEP_SECONDS = (0.5, 2)
SLEEPERS_PER_WORKER = 4


class Row(NamedTuple):
    case: str
    costs: Costs
    population: int | None = None  # if start-up should be divided by it
    remark: str | None = None


class Bench:
    def __init__(self, fleet: Fleet, broker: Broker, rounds: int) -> None:
        self._fleet, self._broker, self._rounds = fleet, broker, rounds

    async def pool(self, most: int) -> AsyncIterator[Row]:
        """A tenth of the clients a round, so that both sizes miss the workers' caches as often."""
        for grouping, setting in {"grouped": "", "singly": "clients_per_task = 1"}.items():
            for clients in (most // 10, most):
                job = self._pool_job(clients, round_settings=f"fraction = 0.1\n{setting}")
                # New workers each time, or they would have the shards of an earlier case.
                async with self._workers(POOL_WORKERS) as workers:
                    costs = await self._measure(workers, job)
                yield Row(
                    f"{clients:,} clients, {clients // 10:,} a round, {grouping}", costs, clients
                )

    async def sites(self, most: int) -> AsyncIterator[Row]:
        for count in (most // 10, most):
            # New names, so that the start-up of each includes creating its queues.
            names = [f"site-{number}-of-{count}" for number in range(count)]
            job = self._job(
                'factory = "tiny:linear"', f'sites = {json.dumps(names)}\ndataset = "d"'
            )
            program = [sys.executable, str(HERE / "stand_ins.py")]
            stand_ins = self._fleet.start(
                tiny.FEATURES, *names, program=program, FEDQ_BROKER=self._broker.url
            )
            async with _until_done([stand_ins]) as workers:
                costs = await self._measure(workers, job)
            yield Row(f"{count} sites", costs, count)

    async def sleep(self, most: int) -> AsyncIterator[Row]:
        """Each worker has as many clients in both cases, so the lone one ends as soon."""
        alone = {}
        for count in (1, most):
            clients = SLEEPERS_PER_WORKER * count
            async with self._workers(count) as workers:
                for seconds in SLEEP_SECONDS:
                    model = f'factory = "tiny:Sleeper"\nargs = {{ seconds = {seconds} }}'
                    costs = await self._measure(workers, self._pool_job(clients, model))
                    rate = costs.clients / costs.seconds
                    gain = rate / alone.setdefault(seconds, rate)
                    remark = f"At {seconds} s, {count} workers do {gain:.1f} times the work of one."
                    case = f"{clients} clients that sleep {seconds} s, workers: {count}"
                    yield Row(case, costs, remark=remark if count > 1 else None)

    def _workers(self, count: int):
        options = "--allow=tiny:linear", "--allow=tiny:Sleeper", f"--path={HERE}"
        return _until_done([self._fleet.worker(self._broker.url, *options) for _ in range(count)])

    async def _measure(self, workers: list[Command], job: Path) -> Costs:
        return await measure(self._fleet, self._broker, workers, job, self._rounds)

    def _pool_job(
        self, clients: int, model: str = 'factory = "tiny:linear"', round_settings: str = ""
    ) -> Path:
        job = self._job(model, f'train = "train.npz"\nclients = {clients}', round_settings)
        random = np.random.default_rng(0)
        x = random.normal(size=(clients * ROWS, tiny.FEATURES)).astype("float32")
        np.savez(job.parent / "train.npz", x=x, y=random.integers(tiny.CLASSES, size=len(x)))
        return job

    def _job(self, model: str, data: str, round_settings: str = "") -> Path:
        folder = Path(tempfile.mkdtemp(prefix="job-", dir=self._fleet.folder))
        shutil.copy(tiny.__file__, folder)
        (folder / "job.toml").write_text(
            f'rounds = 100000\n[model]\nform = "recipe"\n{model}\n[data]\n{data}\n'
            f"[train]\nbatch_size = {ROWS}\n[round]\n{round_settings}\n"
        )
        return folder / "job.toml"


@asynccontextmanager
async def _until_done(workers: list[Command]) -> AsyncIterator[list[Command]]:
    for worker in workers:
        await worker.logs("ready")
    yield workers
    for worker in workers:
        worker.process.terminate()
    for worker in workers:
        await worker.status()
