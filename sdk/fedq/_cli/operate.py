"""The commands for whoever looks after the broker and the machines."""

import sqlite3
from pathlib import Path
from typing import Annotated

import typer

from fedq._cli import access
from fedq._cli.base import (
    BlobStorePlace,
    Capture,
    CaptureChoice,
    Level,
    check_device,
    execute,
    exit_statuses,
)
from fedq._cli.settings import variables_of
from fedq_common.errors import InvalidInput
from fedq_common.startup import quick_imports

commands = typer.Typer()
commands.add_typer(access.sites, name="site")
commands.add_typer(access.users, name="user")


@commands.command()
def broker(
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="Default: the one last used with DIR, or a free one."),
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="Its data. Default: in your user data folder."),
    ] = None,
    http_api: Annotated[
        bool, typer.Option(help="For `fedq site` and `fedq user`, at the port + 10000.")
    ] = True,
) -> None:
    """Run a local RabbitMQ node on loopback, and print its URL."""
    from fedq._broker.node import serve_until_stopped

    execute(serve_until_stopped(folder, port, management=http_api), Level.info)


@commands.command()
def doctor(
    context: typer.Context,
    broker: Annotated[
        str | None, typer.Option(metavar="URL", help="Default: `broker` in --config.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="SITE.toml", help="Check for this site's workers.")
    ] = None,
    state: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Check for a coordinator with this folder.")
    ] = None,
    device: Annotated[str, typer.Option(callback=check_device, help="As a worker's.")] = "auto",
    capture: CaptureChoice = Capture.auto,
    benchmark: Annotated[
        bool,
        typer.Option(
            "--benchmark", help="Also time fedq beside the usual loop, and compare weights."
        ),
    ] = False,
    cache_mb: Annotated[int, typer.Option(min=0, help="As a worker's.")] = 4096,
    blob_store: BlobStorePlace = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check the broker, permissions, TLS, GPU, datasets and disk, and say how to mend them."""
    with quick_imports():
        from fedq._doctor.command import DoctorOptions, doctor

    variables = variables_of(context.find_root().command)
    options = DoctorOptions(
        broker,
        config,
        state,
        device,
        blob_store,
        cache_mb * 2**20,
        variables,
        capture=capture is Capture.auto,
        benchmark=benchmark,
    )
    execute(doctor(options, as_json=as_json), Level.error)


@commands.command()
def restore(
    state: Annotated[
        Path, typer.Option(metavar="DIR", help="A service's folder, just copied from a backup.")
    ],
    ledgers: Annotated[
        Path, typer.Option(metavar="DIR", help="The newest copy of that folder, or of its ledgers.")
    ],
    seal: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Give up an upload whose newest ledger is lost."),
    ] = None,
) -> None:
    """Bring the privacy ledgers of a restored service up to date, before it starts."""
    with quick_imports():
        from fedq_coordinator.service.restoring import catch_up_ledgers

    with exit_statuses():
        try:
            for line in catch_up_ledgers(state, ledgers, seal or []):
                print(line)
        except (OSError, sqlite3.OperationalError) as error:
            raise InvalidInput(f"cannot restore {state}: {error}") from error
