"""The command line. Each command imports what it needs itself, so that --help is quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedq import __version__, _cli_monitoring, _cli_operate, _cli_service
from fedq._cli_base import (
    BlobStorePlace,
    Capture,
    CaptureChoice,
    Level,
    Overrides,
    check_device,
    execute,
)
from fedq._cli_monitoring import Metrics, RunPage, TensorBoard, monitor_settings
from fedq._cli_settings import CommandsWithSettings, note_unused_broker
from fedq_common.errors import InvalidInput
from fedq_common.monitoring.address import parse_address
from fedq_common.startup import import_aside, quick_imports

app = typer.Typer(
    cls=CommandsWithSettings,
    no_args_is_help=True,
    add_completion=False,
    # Its tracebacks can show local variables, and one of those is the broker's URL.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(_cli_service.commands)
app.add_typer(_cli_operate.commands)
app.add_typer(_cli_monitoring.commands)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fedq {__version__}")
        raise typer.Exit


_DEVICE_HELP = (
    "auto, cpu, cuda or cuda:N. auto takes a GPU if one works. "
    "all, or a list like cuda:0,cuda:2, starts a worker on each."
)


@app.callback()
def main(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Federated learning for PyTorch over RabbitMQ."""


Broker = Annotated[
    str | None,
    typer.Option(
        metavar="local|URL",
        help="A RabbitMQ URL, or local for a private one. Default: all in one process.",
    ),
]
Device = Annotated[
    str, typer.Option(callback=check_device, help=f"For the workers it starts: {_DEVICE_HELP}")
]
SiteFiles = Annotated[
    list[Path] | None,
    typer.Option("--site", metavar="SITE.toml", help="Start this private site's workers here."),
]
QuietLevel = Annotated[
    Level | None, typer.Option(help="Default: warning on a terminal, otherwise info.")
]


@app.command()
def run(
    job: Annotated[Path, typer.Argument(metavar="JOB.toml", help="The job file.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Where results and state go. Default: runs/JOB beside it."
        ),
    ] = None,
    broker: Broker = None,
    workers: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="Workers to start. Default: 2 with local, 0 with a URL, 1 for each --site.",
        ),
    ] = None,
    device: Device = "auto",
    capture: CaptureChoice = Capture.auto,
    sites: SiteFiles = None,
    blob_store: BlobStorePlace = None,
    overrides: Overrides = None,
    metrics: Metrics = None,
    status_page: RunPage = None,
    tensorboard: TensorBoard = None,
    log_level: QuietLevel = None,
) -> None:
    """Train a job. The same command again resumes it."""
    level = log_level or (Level.warning if sys.stderr.isatty() else Level.info)

    async def start() -> None:
        from fedq._run.job_file import load_job
        from fedq._run.watching import watched

        settings = load_job(job, overrides or [])  # Before the seconds that torch takes to import.
        async with watched(settings, monitor_settings(metrics, status_page, tensorboard)) as watch:
            await import_aside("fedq._run.command")
            from fedq._run.command import run_job
            from fedq._run.crew import CrewSettings

            crew = CrewSettings(
                broker or None,
                workers,
                device,
                level.value,
                tuple(sites or ()),
                blob_store,
                capture=capture is Capture.auto,
            )
            await run_job(settings, job, out or job.parent / "runs" / job.stem, crew, watch)

    execute(start(), level)


@app.command()
def predict(
    out: Annotated[
        Path, typer.Argument(metavar="DIR", help="The --out of a run on private sites.")
    ],
    dataset: Annotated[str | None, typer.Option(help="Default: the one it trained on.")] = None,
    split: Annotated[
        str | None, typer.Option(help="Default: predict where a site has it, otherwise test.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option("--at", metavar="NAME", help="Default: all its sites.")
    ] = None,
    broker: Broker = None,
    device: Device = "auto",
    sites: SiteFiles = None,
    log_level: Level = Level.info,
) -> None:
    """Have private sites run a trained model on their data, and keep the predictions."""
    with quick_imports():
        from fedq._run.crew import CrewSettings
        from fedq._run.predict import predict_at_sites

    crew = CrewSettings(broker or None, None, device, log_level.value, tuple(sites or ()))
    execute(predict_at_sites(out, dataset, split, only or [], crew), log_level)


@app.command()
def worker(
    context: typer.Context,
    broker: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Default: `broker` in --config."),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="SITE.toml", help="The site to serve. Default: the pool."),
    ] = None,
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
    device: Annotated[str, typer.Option(callback=check_device, help=_DEVICE_HELP)] = "auto",
    lanes: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=8,
            metavar="N",
            help="Clients to train side by side on a GPU. Default: as many as fit, up to 8.",
        ),
    ] = None,
    capture: CaptureChoice = Capture.auto,
    blob_store: BlobStorePlace = None,
    cache_mb: Annotated[
        int, typer.Option(min=0, help="MiB of data and models to keep in memory, and on disk.")
    ] = 4096,
    grace: Annotated[
        float, typer.Option(min=0, help="Seconds to finish a task in after SIGTERM.")
    ] = 25,
    metrics: Metrics = None,
    log_level: Level = Level.info,
    lifeline: Annotated[bool, typer.Option("--lifeline", hidden=True)] = False,
    trust: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Train tasks from a broker until stopped."""
    from fedq._worker import load_site, serve_until_stopped, watched
    from fedq_protos.site import Site
    from fedq_worker.vitals import HasVitals
    from fedq_worker.worker import WorkerSettings

    async def start() -> None:
        site = load_site(config, allow or [])
        if not (url := broker or (site.broker and site.broker.get_secret_value())):
            raise InvalidInput("give --broker URL, set FEDQ_BROKER, or put `broker` in --config")
        if config and site.broker and not lifeline:
            note_unused_broker(context, config)
        if capture is Capture.off and (lanes or 1) > 1:
            raise InvalidInput(f"--lanes {lanes} needs captured steps; leave out --capture off")
        if blob_store and site.is_private:
            raise InvalidInput("--blob-store is for the pool; a private site uses only the broker")
        async with watched(parse_address("--metrics", metrics), site) as workers:
            if device == "all" or "," in device:
                await start_several(url, workers)
            else:
                await start_one(url, site, workers)

    async def start_one(url: str, site: Site, workers: list[HasVitals]) -> None:
        folders = [*(path or []), *([config.parent] if config else []), Path.cwd()]
        settings = WorkerSettings(
            device=device,
            lanes=lanes,
            capture=capture is Capture.auto,
            site=site,
            trusts=lambda run: run == trust,
            import_folders=tuple(str(folder.absolute()) for folder in folders),
            cache_bytes=cache_mb * 2**20,
            grace_seconds=grace,
            log_level=log_level.value,
        )
        await serve_until_stopped(url, blob_store, settings, workers, lifeline=lifeline)

    async def start_several(url: str, workers: list[HasVitals]) -> None:
        await import_aside("fedq_worker.trainer.device_choice")
        from fedq._worker_processes import serve_on_each
        from fedq_worker.trainer.device_choice import choose_device, devices_for, require_lanes

        for each in (devices := devices_for(device)):
            require_lanes(choose_device(each), lanes)
        given = [
            *[("config", config), ("lanes", lanes), ("cache-mb", cache_mb), ("grace", grace)],
            *[("log-level", log_level.value), ("trust", trust), ("blob-store", blob_store)],
            ("capture", capture.value),
            *(("allow", name) for name in allow or []),
            *(("path", folder) for folder in path or []),
        ]
        options = [f"--{name}={value}" for name, value in given if value is not None]
        await serve_on_each(devices, url, options, workers)

    execute(start(), log_level)
