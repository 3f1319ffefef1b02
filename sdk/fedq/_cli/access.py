"""`fedq site` and `fedq user`: credentials for workers, and for people who submit jobs."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedq._access.roles import Kind, require_name
from fedq._cli.base import Level, execute

if TYPE_CHECKING:
    from fedq._access.accounts import Accounts

sites = typer.Typer(no_args_is_help=True, help="Credentials for a site's workers, or the pool's.")
users = typer.Typer(no_args_is_help=True, help="Credentials for people who submit jobs.")

Name = Annotated[str, typer.Argument(metavar="NAME")]
Broker = Annotated[str, typer.Option(metavar="URL", help="With a RabbitMQ administrator's login.")]
Api = Annotated[
    str | None,
    typer.Option(metavar="URL", help="The broker's HTTP API. Default: at its port + 10000."),
]
Out = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Default: NAME.toml. One from before keeps its password."),
]
PublicUrl = Annotated[
    str | None,
    typer.Option(metavar="URL", help="The broker as they reach it, like amqps://broker.example."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@sites.command("add")
def add_site(
    name: Name,
    broker: Broker,
    out: Out = None,
    public_url: PublicUrl = None,
    login: Annotated[
        str | None, typer.Option(metavar="USER", help="Its broker user. Default: FILE's, or NAME.")
    ] = None,
    management: Api = None,
) -> None:
    """Create a broker user for the site, or for `pool`, and write the site's file."""
    execute(_add("site", name, login, broker, management, public_url, out), Level.warning)


@users.command("add")
def add_user(
    name: Name,
    broker: Broker,
    out: Out = None,
    public_url: PublicUrl = None,
    management: Api = None,
) -> None:
    """Create a broker user who can only call the service, and write their file."""
    execute(_add("user", name, name, broker, management, public_url, out), Level.warning)


@sites.command("list")
def list_sites(broker: Broker, as_json: Json = False, management: Api = None) -> None:
    """List the sites that have credentials."""
    execute(_list("site", broker, management, as_json=as_json), Level.warning)


@users.command("list")
def list_users(broker: Broker, as_json: Json = False, management: Api = None) -> None:
    """List the people who have credentials."""
    execute(_list("user", broker, management, as_json=as_json), Level.warning)


@sites.command("remove")
def remove_site(name: Name, broker: Broker, management: Api = None) -> None:
    """Delete the site's credentials, which cuts off its workers."""
    execute(_remove("site", name, broker, management), Level.warning)


@users.command("remove")
def remove_user(name: Name, broker: Broker, management: Api = None) -> None:
    """Delete a person's credentials. Their runs and uploads stay."""
    execute(_remove("user", name, broker, management), Level.warning)


@asynccontextmanager
async def _accounts(kind: Kind, broker: str, api: str | None) -> AsyncIterator["Accounts"]:
    from fedq._access.accounts import Accounts
    from fedq._access.management import management_of
    from fedq_common.transport.address import parse_urls

    async with management_of(parse_urls(broker), api) as management:
        yield Accounts(management, kind)


async def _add(
    kind: Kind,
    name: str,
    login: str | None,
    broker: str,
    api: str | None,
    public: str | None,
    out: Path | None,
) -> None:
    from fedq._access import files
    from fedq_common.transport.address import parse_urls

    require_name(kind, name)
    file = out or Path(f"{name}.toml")
    kept = files.kept_url(kind, name, file)
    login = login or (kept and kept.user) or name
    require_name("user", login)
    urls = files.new_urls(login, parse_urls(broker), public)
    async with _accounts(kind, broker, api) as accounts:
        if kept:
            password = await accounts.restore(name, urls[0], kept, file)
            if public:
                files.readdress(file, [url.with_password(password) for url in urls])
            print(
                f"The password in {file} is in force. For a new one, run "
                f"`fedq {kind} remove {name}`, delete that file, and add it again."
            )
        else:
            await accounts.add(name, urls, file)
            print(files.instructions(kind, name, urls, file))
    await _tell_service(kind, name, broker, is_served=True)


async def _list(kind: Kind, broker: str, api: str | None, *, as_json: bool) -> None:
    async with _accounts(kind, broker, api) as accounts:
        logins = await accounts.logins()
    if as_json:
        return print(json.dumps([{"name": name, "login": each} for each, name in logins.items()]))
    for login, name in logins.items():
        print(name if login == name else f"{name} (logs in as {login})")
    return None


async def _remove(kind: Kind, name: str, broker: str, api: str | None) -> None:
    async with _accounts(kind, broker, api) as accounts:
        await accounts.remove(name)
    print(f"Removed the {kind} {name}, and closed its connections.")
    await _tell_service(kind, name, broker, is_served=False)


async def _tell_service(kind: Kind, name: str, broker: str, *, is_served: bool) -> None:
    from fedq._access.announcing import announce
    from fedq_protos.names import POOL

    if kind == "site" and name != POOL:
        print(await announce(broker, name, is_served=is_served))
