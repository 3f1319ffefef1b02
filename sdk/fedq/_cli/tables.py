"""The commands that size up a federation: `fedq stats` and `fedq baselines`."""

from pathlib import Path
from typing import Annotated

import typer

from fedq._cli.base import Json, Level, Overrides, execute, exit_statuses
from fedq._cli.run import Broker, Device, SiteFiles
from fedq_common.startup import quick_imports

commands = typer.Typer()

JobFile = Annotated[Path, typer.Argument(metavar="JOB.toml", help="The job file.")]


@commands.command()
def stats(
    job: JobFile,
    page: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="For the plots. Default: runs/JOB-stats.html beside it."),
    ] = None,
    as_json: Json = False,
    broker: Broker = None,
    sites: SiteFiles = None,
    overrides: Overrides = None,
    log_level: Level = Level.warning,
) -> None:
    """Show what each holder's training rows are like, and how they differ. It needs no model."""
    from fedq._run.job_file import load_job_data

    with exit_statuses():
        data = load_job_data(job, overrides or [])
    with quick_imports():
        from fedq._run.local_cluster import ClusterSettings
        from fedq._run.stats import show_statistics

    cluster = ClusterSettings(broker or None, None, "auto", log_level.value, tuple(sites or ()))
    page = page or job.parent / "runs" / f"{job.stem}-stats.html"
    execute(show_statistics(data, job, page, cluster, as_json=as_json), log_level)


@commands.command()
def baselines(
    job: JobFile,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For its runs. Default: runs/JOB-baselines beside it."),
    ] = None,
    as_json: Json = False,
    broker: Broker = None,
    device: Device = "auto",
    sites: SiteFiles = None,
    overrides: Overrides = None,
    log_level: Level = Level.warning,
) -> None:
    """Compare a job with each holder alone, and with all the data in one place."""
    from fedq._run.job_file import load_job

    with exit_statuses():
        settings = load_job(job, overrides or [])
    with quick_imports():
        from fedq._run.baselines import run_baselines
        from fedq._run.local_cluster import ClusterSettings

    cluster = ClusterSettings(broker or None, None, device, log_level.value, tuple(sites or ()))
    out = out or job.parent / "runs" / f"{job.stem}-baselines"
    execute(run_baselines(settings, job, out, cluster, as_json=as_json), log_level)
