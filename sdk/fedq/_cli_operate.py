"""The commands for whoever looks after the broker and its users."""

from pathlib import Path
from typing import Annotated

import typer

from fedq import _cli_access
from fedq._cli_base import Level, execute

commands = typer.Typer()
commands.add_typer(_cli_access.sites, name="site")
commands.add_typer(_cli_access.users, name="user")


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
    """Run a private RabbitMQ node on loopback, and print its URL."""
    from fedq._broker.node import serve_until_stopped

    execute(serve_until_stopped(folder, port, management=http_api), Level.info)
