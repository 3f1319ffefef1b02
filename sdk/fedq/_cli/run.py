"""The commands that coordinate one job themselves: `fedq run` and `fedq predict`."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedq._cli.base import (
    DEVICE_HELP,
    BlobStorePlace,
    Capture,
    CaptureChoice,
    Level,
    MlflowUri,
    Overrides,
    check_device,
    execute,
    exit_statuses,
    which_weights,
)
from fedq._cli.monitoring import Metrics, RunPage, TensorBoard, monitor_settings
from fedq._cli.service import run_or_folder
from fedq_common.errors import InvalidInput
from fedq_common.startup import import_aside, quick_imports

if TYPE_CHECKING:
    from fedq._run.watching import Watch
    from fedq_protos.job import Job

commands = typer.Typer()

Broker = Annotated[
    str | None,
    typer.Option(
        metavar="local|URL",
        help="A RabbitMQ URL, or local for one on this machine. Default: all in one process.",
    ),
]
Device = Annotated[
    str, typer.Option(callback=check_device, help=f"For the workers it starts: {DEVICE_HELP}")
]
SiteFiles = Annotated[
    list[Path] | None,
    typer.Option("--site", metavar="SITE.toml", help="Start this private site's workers here."),
]
QuietLevel = Annotated[
    Level | None, typer.Option(help="Default: warning on a terminal, otherwise info.")
]


@commands.command()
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
            help="Workers to start. Default: 1, and more on idle cores if the job is long; "
            "2 with local, 0 with a URL, 1 for each --site.",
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
    mlflow: MlflowUri = None,
    log_level: QuietLevel = None,
) -> None:
    """Train a job. The same command again resumes it."""
    level = log_level or (Level.warning if sys.stderr.isatty() else Level.info)

    async def start() -> None:
        with quick_imports():
            from fedq._run.job_file import load_job
            from fedq._run.watching import watched
            from fedq_coordinator.tracking.tracker import tracking

        settings = load_job(job, overrides or [])  # Before the seconds that torch takes to import.
        async with (
            watched(settings, monitor_settings(metrics, status_page, tensorboard)) as watch,
            tracking(mlflow) as watch.monitor.tracker,
        ):
            await train(settings, watch)

    async def train(settings: "Job", watch: "Watch") -> None:
        from fedq._broker.temporary import LOCAL, temporary_node

        # The broker starts on another core while torch is imported.
        async with temporary_node() if broker == LOCAL else nullcontext() as node:
            await import_aside("fedq._run.command")
            from fedq._run.command import run_job
            from fedq._run.local_cluster import ClusterSettings

            cluster = ClusterSettings(
                broker or None,
                workers,
                device,
                level.value,
                tuple(sites or ()),
                blob_store,
                capture=capture is Capture.auto,
                may_grow=True,
                node=node,
            )
            await run_job(settings, job, out or job.parent / "runs" / job.stem, cluster, watch)

    execute(start(), level)


@commands.command()
def predict(
    out: Annotated[
        Path, typer.Argument(metavar="RUN", help="The --out of `fedq run`, or a service's run.")
    ],
    rows: Annotated[
        Path | None, typer.Option("--input", metavar="FILE", help="New rows on this machine.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Where their predictions go.")
    ] = None,
    model: Annotated[
        str, typer.Option(metavar="last|best|ROUND", help="With --input, which weights.")
    ] = "last",
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="How --input is written: encoding=cp1252."),
    ] = None,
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
    """Predict for new rows with --input, or have private sites predict and keep the results."""
    with exit_statuses():
        if bool(rows) != bool(output) or (not rows and (overrides or model != "last")):
            raise InvalidInput("--input and --output go together, and --model and --set need them")
        if rows and output:
            if dataset or split or only or sites or device != "auto":
                raise InvalidInput("--dataset, --split, --at, --site and --device are for sites")
            return _predict_here(out, rows, output, model, overrides or [], broker, log_level)
    with quick_imports():
        from fedq._run.local_cluster import ClusterSettings
        from fedq._run.predict import predict_at_sites

    cluster = ClusterSettings(broker or None, None, device, log_level.value, tuple(sites or ()))
    execute(predict_at_sites(out, dataset, split, only or [], cluster), log_level)
    return None


def _predict_here(
    run: Path,
    rows: Path,
    output: Path,
    model: str,
    keys: list[str],
    broker: str | None,
    level: Level,
) -> None:
    from fedq_common.logs import configure_logs

    configure_logs(level.value)
    with quick_imports():
        from fedq._api.trained import trained_model
        from fedq._run.job_file import with_overrides

    if output.exists() and rows.exists() and output.samefile(rows):
        raise InvalidInput("--output would replace --input; choose another file")
    if output.suffix.lower() != ".csv":
        raise InvalidInput("the predictions are written as CSV, so give --output that suffix")
    which = which_weights(model)
    with run_or_folder(str(run), broker) as source, trained_model(source, which) as trained:
        count = trained.predictor().write(rows, output, with_overrides({}, keys))
    print(f"{count:,} rows are in {output}")
