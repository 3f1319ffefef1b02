"""The command line. Each command imports what it needs itself, so that --help is quick."""

import asyncio
import re
import signal
import sys
from collections.abc import Coroutine
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from fedq import __version__
from fedq_common.errors import FedqError, InvalidInput

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    # Its tracebacks can show local variables, and one of those is the broker's URL.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Level(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


def _check_device(device: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise typer.BadParameter("choose auto, cpu, cuda or cuda:N")
    return device


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fedq {__version__}")
        raise typer.Exit


_DEVICE_HELP = "auto, cpu, cuda or cuda:N. auto takes a GPU if there is one."


@app.callback()
def main(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Federated learning for PyTorch over RabbitMQ."""


@app.command()
def run(
    job: Annotated[Path, typer.Argument(metavar="JOB.toml", help="The job file.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Where results and state go. Default: runs/JOB beside it."
        ),
    ] = None,
    broker: Annotated[
        str | None,
        typer.Option(
            metavar="local|URL",
            envvar="FEDQ_BROKER",
            help="A RabbitMQ URL, or local for a private one. Default: all in one process.",
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="Workers to start. Default: 2 with local, 0 with a URL."
        ),
    ] = None,
    device: Annotated[
        str, typer.Option(callback=_check_device, help=f"For those workers: {_DEVICE_HELP}")
    ] = "auto",
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a job key, as in train.epochs=2."),
    ] = None,
    log_level: Annotated[
        Level | None, typer.Option(help="Default: warning on a terminal, otherwise info.")
    ] = None,
) -> None:
    """Train a job. The same command again resumes it."""
    level = log_level or (Level.warning if sys.stderr.isatty() else Level.info)

    async def start() -> None:
        from fedq._run.job_file import load_job

        settings = load_job(job, overrides or [])  # Before the seconds that torch takes to import.

        from fedq._run.command import run_job
        from fedq._run.crew import CrewSettings

        crew = CrewSettings(broker or None, workers, device, level.value)
        await run_job(settings, job, out or job.parent / "runs" / job.stem, crew)

    _execute(start(), level)


@app.command()
def worker(
    broker: Annotated[
        str, typer.Option(metavar="URL", envvar="FEDQ_BROKER", help="The RabbitMQ to serve.")
    ],
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE:NAME", help="A model factory or loss that jobs may import."),
    ] = None,
    path: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True,
            file_okay=False,
            metavar="DIR",
            help="A folder to import those from, before the current one.",
        ),
    ] = None,
    device: Annotated[str, typer.Option(callback=_check_device, help=_DEVICE_HELP)] = "auto",
    cache_mb: Annotated[
        int, typer.Option(min=0, help="MiB of data and models to keep in memory, and on disk.")
    ] = 4096,
    grace: Annotated[
        float, typer.Option(min=0, help="Seconds to finish a task in after SIGTERM.")
    ] = 25,
    log_level: Level = Level.info,
    lifeline: Annotated[bool, typer.Option("--lifeline", hidden=True)] = False,
) -> None:
    """Train tasks from a broker until stopped."""
    from fedq._worker import serve_until_stopped
    from fedq_worker.worker import WorkerSettings

    settings = WorkerSettings(
        device=device,
        allow=allow or [],
        cache_bytes=cache_mb * 2**20,
        grace_seconds=grace,
        log_level=log_level.value,
    )
    sys.path[:0] = [str(folder.absolute()) for folder in (*(path or []), Path.cwd())]
    _execute(serve_until_stopped(broker, settings, lifeline=lifeline), log_level)


@app.command()
def broker(
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="Default: the one last used with DIR, or a free one."),
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="Its data. Default: in your user data folder."),
    ] = None,
) -> None:
    """Run a private RabbitMQ node on loopback, and print its URL."""
    from fedq._broker.node import serve_until_stopped

    _execute(serve_until_stopped(folder, port), Level.info)


def _execute(command: Coroutine[Any, Any, None], level: Level) -> None:
    from fedq_common.logs import configure_logs

    configure_logs(level.value)
    received: list[signal.Signals] = []

    async def until_signalled() -> None:
        def cancel(number: signal.Signals) -> None:
            received.append(number)
            task.cancel()

        task = asyncio.ensure_future(command)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, cancel, number)
        await task

    try:
        asyncio.run(until_signalled())
    except FedqError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InvalidInput) else 1) from None
    except asyncio.CancelledError:
        raise typer.Exit(128 + received[0]) from None
