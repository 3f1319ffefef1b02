"""`fedq worker`."""

from pathlib import Path
from typing import Annotated

import typer

from fedq._cli.base import (
    DEVICE_HELP,
    BlobStorePlace,
    Capture,
    CaptureChoice,
    Level,
    check_device,
    execute,
)
from fedq._cli.monitoring import Metrics
from fedq._cli.settings import note_unused_broker
from fedq_common.errors import InvalidInput
from fedq_common.monitoring.address import parse_address
from fedq_common.startup import import_aside

commands = typer.Typer()


@commands.command()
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
    name: Annotated[
        str | None,
        typer.Option(
            help="What the status page, `fedq workers` and logs call it. "
            "Default: the host's name at the pool, and none at a private site."
        ),
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE:NAME", help="A factory or function that jobs may import."),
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
    device: Annotated[str, typer.Option(callback=check_device, help=DEVICE_HELP)] = "auto",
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
    from fedq_worker.stats import HasStats
    from fedq_worker.worker import WorkerSettings, name_for

    async def start() -> None:
        site = load_site(config, allow or [])
        if not (url := broker or (site.broker and site.broker.get_secret_value())):
            raise InvalidInput("give --broker URL, set FEDQ_BROKER, or put `broker` in --config")
        if config and site.broker and not lifeline:
            note_unused_broker(context, config)
        if capture is Capture.off and (lanes or 1) > 1:
            raise InvalidInput(f"--lanes {lanes} needs captured steps; leave out --capture off")
        if blob_store and site.holds_own_data:
            raise InvalidInput("--blob-store is for the pool; a private site uses only the broker")
        async with watched(parse_address("--metrics", metrics), site) as workers:
            if device == "all" or "," in device:
                await start_several(url, name_for(site, name), workers)
            else:
                await start_one(url, site, workers)

    async def start_one(url: str, site: Site, workers: list[HasStats]) -> None:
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
            name=name,
        )
        await serve_until_stopped(url, blob_store, settings, workers, lifeline=lifeline)

    async def start_several(url: str, shared_name: str | None, workers: list[HasStats]) -> None:
        await import_aside("fedq_worker.trainer.pytorch.device_choice")
        from fedq._worker_processes import serve_on_each
        from fedq_worker.trainer.pytorch.device_choice import (
            choose_device,
            devices_for,
            require_lanes,
        )

        for each in (devices := devices_for(device)):
            require_lanes(choose_device(each), lanes)
        given = [
            *[("config", config), ("lanes", lanes), ("cache-mb", cache_mb), ("grace", grace)],
            *[("log-level", log_level.value), ("trust", trust), ("blob-store", blob_store)],
            ("capture", capture.value),
            *(("allow", each) for each in allow or []),
            *(("path", folder) for folder in path or []),
        ]
        options = [f"--{key}={value}" for key, value in given if value is not None]
        await serve_on_each(devices, shared_name, url, options, workers)

    execute(start(), log_level)
