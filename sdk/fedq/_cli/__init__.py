"""The command line. Each command imports what it needs itself, so that --help is quick."""

from typing import Annotated

import typer

from fedq import __version__
from fedq._cli import audit, monitoring, operate, run, service, tables, worker
from fedq._cli.settings import CommandsWithSettings

app = typer.Typer(
    cls=CommandsWithSettings,
    no_args_is_help=True,
    add_completion=False,
    # Its tracebacks can show local variables, and one of those is the broker's URL.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (run, tables, worker, service, operate, audit, monitoring):
    app.add_typer(group.commands)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fedq {__version__}")
        raise typer.Exit


@app.callback()
def main(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Federated learning for PyTorch over RabbitMQ."""
