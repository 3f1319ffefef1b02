"""`fedq key` and `fedq audit`: a site's signing key, and the log that it signs."""

from pathlib import Path
from typing import Annotated

import typer

from fedq._cli.base import Json, exit_statuses

commands = typer.Typer()
audit = typer.Typer(no_args_is_help=True, help="A site's log of all that may have left it.")
commands.add_typer(audit, name="audit")

SiteFile = Annotated[Path, typer.Argument(metavar="SITE.toml", help="The site's file.")]


@commands.command()
def key(site: SiteFile) -> None:
    """Print a site's public key, for its peers. It makes the key if there is none."""
    from fedq._audit import public_key_of

    with exit_statuses():
        print(public_key_of(site))


@audit.command()
def show(
    site: SiteFile,
    run: Annotated[str | None, typer.Option(metavar="RUN", help="Only this run's.")] = None,
    as_json: Json = False,
) -> None:
    """List the entries, and mark each sum whose sites have changed."""
    from fedq._audit import show_log

    with exit_statuses():
        show_log(site, run, as_json=as_json)


@audit.command()
def verify(
    site: SiteFile,
    head: Annotated[
        str | None, typer.Option(metavar="N:HASH", help="One that this printed before.")
    ] = None,
    keys: Annotated[
        list[str] | None,
        typer.Option("--key", metavar="PUBLIC_KEY", help="One that the site has had before."),
    ] = None,
) -> None:
    """Check the numbering, the chain and the signatures, and print the head to keep elsewhere."""
    from fedq._audit import verified_head

    with exit_statuses():
        print(verified_head(site, head, keys or []))
