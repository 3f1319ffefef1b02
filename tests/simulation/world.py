"""A coordinator and its workers, each a process that can be killed on a machine of its own."""

import asyncio
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from random import Random
from unittest.mock import patch

import torch
from structlog.testing import capture_logs

from fedq._run.command import run_job
from fedq._run.job_file import load_job
from fedq._run.local_cluster import ClusterSettings
from fedq._worker import load_site
from fedq_common.concurrency import race
from fedq_common.errors import RunFailed
from fedq_coordinator.engine import Engine
from fedq_coordinator.state.store import open_store
from fedq_protos.reports import Failed
from fedq_protos.site import Site
from fedq_worker import worker
from fedq_worker.trainer import serve
from fedq_worker.trainer.executor import Executor
from fedq_worker.trainer_protocol import Order, Rebuild
from simulation.clock import process, virtual_time
from simulation.network import Broker, Line
from support.jobs import trusting

_CPU = torch.device("cpu")
_line = ContextVar("line")


class Reference:
    """A job as it stood before its first round, and how it ends when nothing goes wrong."""

    def __init__(self, job):
        self.job, self.start = job, job.folder / "start"
        self.sites = getattr(job, "sites", [])
        files = tuple(site.file for site in self.sites)

        def keep(run):
            shutil.copytree(run.folder, self.start)

        settings = ClusterSettings(None, None, "cpu", "warning", files)
        with (
            patch.object(worker, "Supervisor", partial(_Trainer, None)),
            capture_logs(),
            redirect_stdout(None),
        ):
            asyncio.run(run_job(load_job(job.file, []), job.file, job.out, settings, None, keep))
        self.bits = job.bits

    def restore(self):
        for folder in (self.job.out, *(site.state for site in self.sites)):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self.start, self.job.out / "state")


class _Trainer:
    """In place of the child process. It does the real work, at the end of a virtual wait."""

    is_warm, memory, ledger = True, None, None

    def __init__(self, line, setup, in_process):
        self._line, self._executor = line, Executor(setup, _CPU, lambda: None)

    async def ready(self):
        return _environment

    async def perform(self, task):
        if self._line:
            await asyncio.sleep(
                self._line.compute_seconds.get(task.kind, self._line.random.expovariate(2))
            )
            if self._line.has("trainer crash"):
                self._line.suffer("trainer crash", 0)
                return Failed(reason="the trainer process died", cause="crash")
        return self._do(Order(task=task, tier="eager"))

    async def rebuild(self, patch):
        return self._do(Rebuild(patch=patch)) is None

    def _do(self, order):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(serve._perform, self._executor, order).result()

    async def stop(self):
        pass


_environment = serve._ready(_CPU, "eager").environment


class Machine:
    """Runs one program, and starts it again after a kill."""

    def __init__(self, world, name, program):
        self.name, self.line = name, Line(world.broker, world.random)
        self._program, self.start_at = program, 0
        self._process = None

    async def keep_running(self):
        while True:
            while time.monotonic() < self.start_at:
                await asyncio.sleep(0.25)
            self._process = started = _Process(self._program(self.line))
            await asyncio.wait([started.task])
            self._process = None
            if not started.is_dead:
                return started.task.result()
            if not started.task.cancelled():
                started.task.exception()

    async def kill(self, seconds):
        self.start_at = time.monotonic() + seconds
        if self._process:
            self._process.is_dead = True
            self._process.task.cancel()
            await self.line.reset()


class _Process:
    def __init__(self, program):
        self.is_dead = False
        token = process.set(self)
        self.task = asyncio.create_task(program)
        process.reset(token)


class World:
    def __init__(self, reference, random, workers=2, **broker):
        self.job, self.random, self.broker = reference.job, random, Broker(**broker)
        self.engine, self.failures = None, []
        self.coordinator = Machine(self, "coordinator", self._coordinate)
        self.workers = [
            Machine(self, f"{site.name} {number}", partial(self._work, site))
            for site in [load_site(each.file) for each in reference.sites] or [Site()]
            for number in range(workers)
        ]

    async def _coordinate(self, line):
        """A run that has set a task aside is resumed, as its owner would."""
        while True:
            with open_store(self.job.out / "state") as store:
                self.engine = Engine(store.find_run(), line, self.job.out)
                try:
                    return await self.engine.execute()
                except RunFailed as error:
                    if "set aside" not in str(error) or process.get().is_dead:
                        raise
                    self.failures.append(str(error))

    async def _work(self, site, line):
        _line.set(line)
        await worker.Worker(line, replace(trusting("cpu"), site=site)).serve()
        raise AssertionError("a worker has ended")

    async def run(self, *meanwhile):
        """Until the run has ended."""
        others = [*(each.keep_running() for each in self.workers), *map(_and_then_wait, meanwhile)]
        try:
            await race(self.coordinator.keep_running(), *others)
        finally:
            for machine in (self.coordinator, *self.workers):
                await machine.kill(0)


async def _and_then_wait(work):
    await work
    await asyncio.Future()


@contextmanager
def simulated(reference, seed, **options):
    """Yields the world, and a function that runs it beside any coroutines."""
    reference.restore()
    world = World(reference, Random(seed), **options)

    def trainer(setup, in_process):
        return _Trainer(_line.get(), setup, in_process)

    with (
        patch.object(worker, "Supervisor", trainer),
        capture_logs() as world.logs,
        virtual_time(world.random) as run,
    ):
        yield world, lambda *meanwhile: run(world.run(*meanwhile))
