"""`fedq run`: the coordinator of one job."""

import asyncio
import platform
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import structlog
import torch

from fedq._run.display import Display, summary
from fedq._run.local_cluster import ClusterSettings, assemble
from fedq._run.run_folder import RunFolder
from fedq._run.status_source import RunStatusSource
from fedq._run.watching import Watch
from fedq._toml import job_name
from fedq_common.concurrency import in_thread, race
from fedq_common.files import scratch_folder
from fedq_common.transport.interface import Transport
from fedq_common.transport.memory import MemoryTransport
from fedq_coordinator.admission import survey
from fedq_coordinator.dispatch.dispatcher import Dispatcher, inbox_of
from fedq_coordinator.dispatch.leases import Timeouts
from fedq_coordinator.engine import Engine
from fedq_coordinator.monitoring.monitor import Monitor
from fedq_coordinator.monitoring.reporter import RunReporter
from fedq_coordinator.rounds import early_stopping
from fedq_coordinator.state import outputs
from fedq_coordinator.state.store import StoredRun
from fedq_protos.job import Job
from fedq_protos.names import POOL
from fedq_protos.surveys import Survey, SurveyOutcome

log = structlog.get_logger()


async def run_job(
    job: Job,
    job_file: Path,
    out: Path,
    settings: ClusterSettings,
    watch: Watch | None = None,
    when_planned: Callable[[StoredRun], None] = lambda run: None,
) -> None:
    """`when_planned` is called in a thread, before any further round."""
    folder = job_file.absolute().parent
    sys.path[:0] = [str(folder), str(Path.cwd())]
    torch.set_num_threads(job.train.threads)  # Sums and initialisers round differently on more.
    with ExitStack() as resources:
        run_folder = await in_thread(RunFolder, job, out, resources, folder)
        watch = watch or Watch(Monitor(), [])
        command = _Command(run_folder, job, out, settings, watch, when_planned)
        name = job_name(job_file)
        watch.monitor.source = RunStatusSource(command.display, run_folder.id, name, job.rounds)
        await settings.check(command.sites, resuming=run_folder.is_resumed)
        structlog.contextvars.bind_contextvars(run=run_folder.id)
        try:
            run = await race(command.carry_out(folder), command.display.show())
        except asyncio.CancelledError:
            print(_interrupted(command.run, out), file=sys.stderr)
            raise
        print(summary(run, out))


class _Command:
    def __init__(
        self,
        run_folder: RunFolder,
        job: Job,
        out: Path,
        settings: ClusterSettings,
        watch: Watch,
        when_planned: Callable[[StoredRun], None],
    ) -> None:
        self._when_planned = when_planned
        self._folder, self._out, self._settings = run_folder, out, settings
        self._monitor, self._watch = watch.monitor, watch
        self.sites = job.data.sites or [POOL]
        self.display = Display(job.rounds)
        self.run: StoredRun | None = None

    async def carry_out(self, folder: Path) -> StoredRun:
        run_folder, settings = self._folder, self._settings
        trusting = bool(settings.site_files_of_workers(self.sites))
        question = await in_thread(run_folder.question, pool_trusts=trusting)
        if not (question or run_folder.needs_sites_to_resume()):
            self.run = await run_folder.admitted_run(partial(self._ask, MemoryTransport()))
        if self.run and early_stopping.is_finished(self.run):
            # Only the output files may be left to write, and streams to delete on a lasting broker.
            await self._train(await settings.lasting_transport() or MemoryTransport(), None)
        else:
            async with assemble(settings, self.sites, run_folder.id, folder) as cluster:
                await cluster.support(lambda: self._train(cluster.transport, question), self._watch)
        assert self.run
        return self.run

    async def _ask(
        self, transport: Transport, questions: Mapping[str, Survey], deadline: float | None
    ) -> dict[str, SurveyOutcome]:
        # A command that is killed and run again gets the same inbox.
        inbox = inbox_of("survey", self._out / platform.node())
        reporter = RunReporter(self._monitor, self._folder.id)
        with scratch_folder("fedq-survey-") as scratch:
            self.display.dispatcher = Dispatcher(
                transport, inbox, list(questions), scratch, Timeouts(), reporter=reporter
            )
            return await survey.ask_sites(self.display.dispatcher, questions, deadline)

    async def _train(self, transport: Transport, question: Survey | None) -> None:
        self.run = self.run or await self._folder.admitted_run(
            partial(self._ask, transport), question
        )
        await in_thread(self._when_planned, self.run)
        head, form = self.run.head, self.run.plan.blueprint.form
        log.info("resuming" if head.round else "starting", round=head.round + 1, form=form.kind)
        engine = self.display.engine = Engine(self.run, transport, self._out, monitor=self._monitor)
        self.display.dispatcher = engine.dispatcher
        await engine.execute()


def _interrupted(run: StoredRun | None, out: Path) -> str:
    if run is None:
        return "Interrupted before the first round."
    model = out / outputs.MODEL
    saved = f"The model so far is in {model}. " if model.exists() else ""
    return (
        f"Interrupted after round {run.head.round} of {run.plan.job.rounds}. "
        f"{saved}Run the same command again to resume."
    )
