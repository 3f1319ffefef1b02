"""`fedq run`: the coordinator of one job."""

import asyncio
import sys
from contextlib import ExitStack
from pathlib import Path

import structlog
import torch

from fedq._run.crew import CrewSettings, assemble
from fedq._run.display import Display, summary
from fedq._run.resume import Opening
from fedq_common.concurrency import in_thread, race
from fedq_common.transport.interface import Transport
from fedq_common.transport.memory import MemoryTransport
from fedq_coordinator import outputs, standings
from fedq_coordinator.engine import Engine
from fedq_coordinator.store import StoredRun
from fedq_protos.job import Job

log = structlog.get_logger()


async def run_job(job: Job, job_file: Path, out: Path, settings: CrewSettings) -> None:
    folder = job_file.absolute().parent
    sys.path[:0] = [str(folder), str(Path.cwd())]
    torch.set_num_threads(job.train.threads)  # Sums and initialisers round differently on more.
    with ExitStack() as resources:
        opening = await in_thread(Opening, job, out, resources)
        await settings.check(resuming=opening.resumes)
        run = await in_thread(opening.run)
        structlog.contextvars.bind_contextvars(run=run.id)
        log.info("resuming" if run.head.round else "starting", round=run.head.round + 1)
        display = Display(run)
        try:
            await race(_train(run, folder, out, settings, display), display.show())
        except asyncio.CancelledError:
            print(_interrupted(run, out), file=sys.stderr)
            raise
        print(summary(run, out))


async def _train(
    run: StoredRun, folder: Path, out: Path, settings: CrewSettings, display: Display
) -> None:
    async def execute(transport: Transport) -> None:
        display.engine = Engine(run, transport, out)
        await display.engine.execute()

    if standings.is_finished(run):
        # Only the output files may be left to write, and streams to delete on a lasting broker.
        return await execute(settings.lasting_transport() or MemoryTransport())
    async with assemble(settings, run.plan.job, folder) as crew:
        return await crew.support(lambda: execute(crew.transport))


def _interrupted(run: StoredRun, out: Path) -> str:
    model = out / outputs.MODEL
    saved = f"The model so far is in {model}. " if model.exists() else ""
    return (
        f"Interrupted after round {run.head.round} of {run.plan.job.rounds}. "
        f"{saved}Run the same command again to resume."
    )
