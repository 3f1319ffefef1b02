"""The loop of a run: collect a round, commit it, evaluate it."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import structlog

# Optimizers, torch.export and Opacus all import this on first use. It is full of import cycles, so
# two threads that did so at once could each see half of it.
import torch._dynamo  # noqa: F401

from fedq_common.concurrency import in_thread, race
from fedq_common.errors import RunFailed
from fedq_common.strategies import strategy_named
from fedq_common.transport.interface import Transport
from fedq_coordinator.admission.joining import Joining
from fedq_coordinator.dispatch.dispatcher import Dispatcher, inbox_of
from fedq_coordinator.dispatch.leases import Timeouts
from fedq_coordinator.dispatch.progress import say_what_is_awaited
from fedq_coordinator.monitoring.event_file import EventFile
from fedq_coordinator.monitoring.monitor import Monitor
from fedq_coordinator.monitoring.outlook import Outlook
from fedq_coordinator.monitoring.reporter import reporter_for_training
from fedq_coordinator.rounds import commits, early_stopping, evaluation, preparation
from fedq_coordinator.rounds.aggregators import aggregator_of
from fedq_coordinator.rounds.base import RoundUpdates
from fedq_coordinator.state.blob_collector import BlobCollector
from fedq_coordinator.state.outputs import BEST, Outputs
from fedq_coordinator.state.plan import Commit, Record
from fedq_coordinator.state.store import StoredRun
from fedq_protos.names import POOL
from fedq_protos.service import Device

log = structlog.get_logger()


class Engine:
    """Owns one run while it trains. A crash loses only the work since the last commit."""

    def __init__(
        self,
        run: StoredRun,
        transport: Transport,
        out: Path,
        timeouts: Timeouts | None = None,
        *,
        device: Device = "auto",
        checkpoint_due: Callable[[int], bool] = lambda number: False,
        at_rest: asyncio.Lock | None = None,
        monitor: Monitor | None = None,
    ) -> None:
        """While somebody else holds `at_rest`, the last commit and its blobs stay as they are."""
        self.run = run
        self._checkpoint_due, self._at_rest = checkpoint_due, at_rest or asyncio.Lock()
        monitor = self._monitor = monitor or Monitor()
        self._reporter = reporter_for_training(monitor, run.id, run.plan)
        self._events = EventFile(monitor.tensorboard / run.id) if monitor.tensorboard else None
        self._strategy = strategy_named(run.plan.job.strategy, run.plan.blueprint.strategy)
        timeouts, deadline = timeouts or Timeouts(), run.plan.job.round.deadline
        if deadline and not self._strategy.results_per_round(run.plan.job):
            timeouts = replace(timeouts, expiry=max(deadline, timeouts.claim))
        self.dispatcher = Dispatcher(
            transport,
            inbox_of(run.id, run.folder),
            run.plan.sites,
            run.folder,
            timeouts,
            device,
            self._reporter,
        )
        self._collector = BlobCollector(run, self.dispatcher.open_blobs, self._at_rest)
        self._outputs = Outputs(out, run)
        self._joining = Joining(run, self.dispatcher)
        self._aggregator = aggregator_of(run, self.dispatcher)
        self._rounds = self._aggregator.rounds(self._strategy)

    @property
    def rounds_done(self) -> float:
        return self.run.head.round + self._rounds.progress()

    def _next_round(self) -> int:
        return min(self.run.head.round + 1, self.run.plan.job.rounds)

    async def execute(self) -> None:
        """Run to the end. However that goes, the output files then hold the last commit."""
        with structlog.contextvars.bound_contextvars(run=self.run.id), self._tracked():
            try:
                await self._execute()
            except (OSError, sqlite3.OperationalError) as error:
                raise RunFailed(
                    f"cannot write under {self.run.folder.parent}: {error}. Round "
                    f"{self.run.head.round} is safe; make room, then run the same command to resume"
                ) from error

    def _tracked(self) -> AbstractContextManager[None]:
        if not (tracker := self._monitor.tracker):
            return nullcontext()
        info = next(each for each in self._monitor.source.runs() if each.identifier == self.run.id)
        return tracker.following(self.run, info, self._outputs.for_publishing())

    async def _execute(self) -> None:
        try:
            await self._collector.sweep()
            await in_thread(self._outputs.write_history, self.run.history[: self.run.evaluated])
            await in_thread(self._outputs.write_layout)
            await self._write_events()
            await race(
                self._loop(),
                self.dispatcher.serve(),
                self._joining.keep_asking(),
                self._reporter.keep_incidents(self.run.folder),
                say_what_is_awaited(self.dispatcher.progress, self._next_round),
            )
        except BaseException:
            with suppress(OSError):  # The first error is the one to tell.
                await self._wind_up()
            raise
        await self._wind_up()
        await self._collector.sweep()
        await in_thread(self.dispatcher.spool.keep_only, set())

    async def _wind_up(self) -> None:
        try:
            await self._rounds.stop()
            await in_thread(self._outputs.write_history, self.run.history)
            if self.run.head.round:
                await in_thread(self._outputs.write_model)
        finally:
            await self.dispatcher.leave()

    async def _loop(self) -> None:
        self._committed_at = time.monotonic()
        if not self.run.head.round:
            await preparation.prepare(self.run, self.dispatcher, self._aggregator.count_labels)
            # Only now are the weights certain.
            self._rounds = await in_thread(self._aggregator.rounds, self._strategy)
        outlook = partial(self._outlook, time.monotonic(), self.run.head.round)
        with self._monitor.outlooks.including(outlook):
            await self._train()

    def _outlook(self, since: float, first_round: int) -> Outlook:
        job, done = self.run.plan.job, self.rounds_done
        # There, which updates count depends on the order in which they come.
        is_a_race = job.round.deadline or self._strategy.results_per_round(job)
        clients = 1 if is_a_race or POOL not in self.run.plan.sites else job.clients_per_round
        seconds = (time.monotonic() - since) / max(done - first_round, 1 / clients)
        return Outlook(seconds, job.rounds - done, clients, job.train.threads)

    async def _train(self) -> None:
        while not early_stopping.is_finished(self.run):
            if self.run.head.round == self.run.plan.job.rounds:
                await self._evaluate()
                break
            await self._joining.admit_those_ready(self._at_rest)
            # The next round trains meanwhile, but is committed only if this one's scores allow.
            collecting = asyncio.create_task(self._collect())
            try:
                await self._collector.free_outdated()
                await self._evaluate()
                if not early_stopping.is_finished(self.run):
                    await self._commit(await collecting)
            finally:
                collecting.cancel()
                await asyncio.gather(collecting, return_exceptions=True)

    async def _collect(self) -> RoundUpdates:
        with self._reporter.timing("train"):
            updates = await self._rounds.collect()
        return replace(updates, left_out=updates.left_out | self._joining.left_out())

    async def _commit(self, updates: RoundUpdates) -> None:
        run, dispatcher = self.run, self.dispatcher
        workers = sum(dispatcher.progress.workers.values())
        try:
            with self._reporter.timing("merge"):
                head = await in_thread(commits.next_head, run, self._strategy, updates, workers)
        except RunFailed:  # Kept, these updates would fail every resumed run in the same way.
            await in_thread(dispatcher.spool.keep_only, self._rounds.tasks_carried_over())
            raise
        clients = await in_thread(commits.client_progress, run, updates)
        traffic, now = dispatcher.take_traffic(), time.monotonic()
        record = commits.round_record(
            run.plan.job, head.round, updates, now - self._committed_at, traffic
        )
        self._committed_at = now
        environments = dispatcher.environments()
        if environments - run.environments and len(environments | run.environments) > 1:
            log.warning(
                "workers differ in device or version, so the result may differ from run to run",
                environments=sorted(environments | run.environments),
            )
        commit = Commit(head=head, record=record, clients=clients)
        with self._reporter.timing("commit"):
            async with self._at_rest:
                await in_thread(run.commit, commit, environments)
        self._reporter.committed()
        await in_thread(dispatcher.spool.keep_only, self._rounds.tasks_carried_over())

    async def _evaluate(self) -> None:
        """Repeatable up to its last transaction, so a crash in here loses no file."""
        run = self.run
        if run.evaluated == run.head.round:
            return
        with self._reporter.timing("evaluate"):
            scores: Record = {}
            if evaluation.is_due(run):
                scores = await self._aggregator.score()
                early_stopping.require_best_metric(run.plan.job, run.history[-1] | scores)
            record = await in_thread(self._conclude, scores, self._checkpoint_due(run.head.round))
        await self._write_events()
        log.info(
            "round done", **{k: v for k, v in record.items() if not isinstance(v, list | dict)}
        )

    async def _write_events(self) -> None:
        if self._events:
            await in_thread(self._events.keep_up, self.run.history[: self.run.evaluated])

    def _conclude(self, scores: Record, checkpoint_is_due: bool) -> Record:
        run, job = self.run, self.run.plan.job
        record = run.history[-1] | scores
        if job.best_metric in record and (
            early_stopping.best_round(job, [*run.history[:-1], record]) == run.head.round
        ):
            self._outputs.write_model(BEST)
        self._outputs.write_checkpoint(checkpoint_is_due)
        run.add_scores(scores)
        self._outputs.append_history(record)
        return record
