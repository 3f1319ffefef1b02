"""The one file that a site or a person is handed."""

import base64
import os.path
import secrets
import shlex
from pathlib import Path

import tomlkit
from yarl import URL

from fedq._access.roles import Kind
from fedq._settings_file import broker_in
from fedq._toml import read_tables
from fedq_common.errors import InvalidInput
from fedq_common.files import replacing
from fedq_common.transport.address import is_loopback, joined, parse_urls, tls_context, virtual_host
from fedq_protos.names import POOL

_USES = {"site": "fedq worker --config", "user": "fedq submit JOB.toml --settings"}
_OWN_KEYS = ("certfile", "keyfile")
_DATASET = """
# Say where your data is. Paths are relative to this file.
# [datasets.scans]
# train = "scans/train"
# test = "scans/test"
"""


def new_urls(login: str, nodes: list[URL], public: str | None) -> list[URL]:
    """With a fresh password, and nothing that is the administrator's own or a path of theirs."""
    addresses = parse_urls(public) if public else nodes
    if public and any(url.user or url.password for url in addresses):
        raise InvalidInput("--public-url takes no user or password")
    if public and any(url.path[1:] not in ("", virtual_host(nodes[0])) for url in addresses):
        raise InvalidInput("--public-url names another virtual host than --broker")
    password, urls = secrets.token_hex(24), []
    for url in addresses:
        own = {key: url.query[key] for key in _OWN_KEYS if public and key in url.query}
        query = own | {key: url.query[key] for key in url.query.keys() & {"heartbeat"}}
        if url.scheme == "amqps" and (ca := _private_ca(url) or _private_ca(nodes[0])):
            query["cadata"] = base64.b64encode(ca).decode()
        url = url.with_user(login).with_password(password)
        urls.append(url.with_path(nodes[0].raw_path, encoded=True).with_query(query))
    return urls


def _private_ca(url: URL) -> bytes:
    if not (trusted := {key: url.query[key] for key in url.query.keys() & {"cafile", "cadata"}}):
        return b""
    if certificates := tls_context(url.with_query(trusted)).get_ca_certs(binary_form=True):
        return b"".join(certificates)
    raise InvalidInput("the URL's `cafile` or `cadata` holds no certificate of a CA")


def kept_url(kind: Kind, name: str, file: Path) -> URL | None:
    """The credentials in a file from before, or None if there is no such file."""
    # FEDQ_OUT may be meant for `fedq run`.
    if file.suffix != ".toml":
        raise InvalidInput(f"--out must name a .toml file, and not {file}")
    # Path.exists raises for a folder that may not be entered, or a name that is too long.
    if not os.path.exists(file):  # noqa: PTH110
        return None
    url, site = parse_urls(broker_in(file))[0], read_tables(file, kind).get("name")
    is_theirs = (site or POOL) == name if kind == "site" else site is None
    if not is_theirs:
        raise not_theirs(name, file)
    return url


def not_theirs(name: str, file: Path) -> InvalidInput:
    return InvalidInput(f"{file} exists, and is not {name}'s; choose another --out")


def text_of(kind: Kind, name: str, urls: list[URL]) -> str:
    document = tomlkit.document()
    document.add(
        tomlkit.comment(f"For `{_USES[kind]} FILE`. It holds a password: keep it private.")
    )
    if kind == "site":
        document["name"] = name
    document["broker"] = joined(urls)
    return tomlkit.dumps(document) + (_DATASET if kind == "site" and name != POOL else "")


def instructions(kind: Kind, name: str, urls: list[URL], file: Path) -> str:
    lines = [f"Wrote {file}, which holds a password. Hand it over privately, to be used as:"]
    lines += [f"  {_USES[kind]} {shlex.quote(file.name)}"]
    if is_loopback(urls[0]):
        lines += ["Its address works on this machine only. --public-url gives another."]
    elif urls[0].scheme == "amqp":
        lines += ["Its address is not amqps, so that password and all data travel unencrypted."]
    return "\n".join(lines)


def readdress(file: Path, urls: list[URL]) -> None:
    """All else in the file stays as it was written."""
    document = tomlkit.parse(file.read_text(encoding="utf-8-sig"))
    document["broker"] = joined(urls)
    write(file, tomlkit.dumps(document))


def write(file: Path, text: str) -> None:
    """Readable by its owner alone."""
    try:
        with replacing(file) as draft:
            draft.touch(mode=0o600, exist_ok=False)
            draft.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InvalidInput(f"cannot write {file}: {error.strerror}") from error
