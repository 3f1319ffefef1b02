"""A broker's address: a URL for each node, which also says whom to trust and who we are.

No error repeats a URL as it was given, since it may hold a password.
"""

import base64
import ipaddress
import os.path
import re
import ssl
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from yarl import URL

from fedq_common.errors import InvalidInput
from fedq_protos.settings import unknown

_FILES = ("cafile", "certfile", "keyfile")
TLS_KEYS = (*_FILES, "cadata")
_KEYS = ("heartbeat", "streams", *TLS_KEYS)
_USUAL_PORTS = {"amqp": 5672, "amqps": 5671}
_LONGEST_HEARTBEAT = 65535
_AMAZON_MQ = re.compile(r"\.mq\.[a-z0-9-]+\.(amazonaws\.com(\.cn)?|on\.aws)$")
# RabbitMQ's own habit: AMQP on 5672 or 5671, and its HTTP API on 15672 or 15671.
MANAGEMENT_OFFSET = 10000


def parse_urls(text: str) -> list[URL]:
    """One URL, or several of one cluster with commas between them."""
    urls = [_parse_url(each) for each in re.split(r"\s*,\s*(?=amqps?://)", text.strip())]
    if len({(url.user, virtual_host(url)) for url in urls}) > 1:
        raise InvalidInput("the URLs of a cluster must name the same user and virtual host")
    return urls


def _parse_url(text: str) -> URL:
    with suppress(ValueError):
        url = URL(text)
        # An @ further on means that a reserved character cut the password short.
        rest = url.raw_path + url.raw_fragment
        has_real_query = url.password is not None and url.query.keys() <= set(_KEYS)
        is_cut = "@" in rest or ("@" in url.raw_query_string and not has_real_query)
        is_list = "," in f"{url.host}{rest}" or text.count("://") > 1
        if url.scheme in _USUAL_PORTS and url.host and not is_cut and not is_list:
            return _with_known_keys(url)
    raise InvalidInput(
        "the broker must be a URL like amqp://user:password@host:5672/vhost, or several with "
        "commas between them, with any of / ? # @ in the password percent-encoded"
    )


def _with_known_keys(url: URL) -> URL:
    for key, value in url.query.items():
        if key not in _KEYS:
            raise InvalidInput(f"the broker's URL: {unknown('key', key, _KEYS)}")
        if key in TLS_KEYS and url.scheme != "amqps":
            raise InvalidInput(f"the broker's URL has `{key}`, so it must start with amqps://")
        if key == "heartbeat" and not (value.isdecimal() and int(value) < _LONGEST_HEARTBEAT):
            raise InvalidInput("the broker's URL: `heartbeat` must be a whole number of seconds")
        if key == "streams" and value not in ("on", "off"):
            raise InvalidInput("the broker's URL: `streams` must be on or off")
    if "keyfile" in url.query and "certfile" not in url.query:
        raise InvalidInput("the broker's URL has `keyfile`, so it needs `certfile` too")
    return url


def why_no_streams(url: URL) -> str | None:
    """Where none may even be tried: on Amazon MQ, creating one can lose data."""
    if "streams" in url.query:
        return "the URL has streams=off" if url.query["streams"] == "off" else None
    return "Amazon MQ does not support them" if _AMAZON_MQ.search(url.host or "") else None


def joined(urls: list[URL]) -> str:
    return ",".join(map(str, urls))


def without_secrets(*urls: URL) -> str:
    return joined([url.with_password(None).with_query(None) for url in urls])


def virtual_host(url: URL) -> str:
    return url.path[1:] or "/"


def is_loopback(url: URL) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(url.host or "").is_loopback
    return url.host == "localhost"


def port_of(url: URL) -> int:
    return url.port or _USUAL_PORTS[url.scheme]


def with_files_beside(text: str, file: Path, keys: Sequence[str] = _FILES) -> str:
    """For an address that was read from `file`, to which its paths are relative."""

    def anchored(url: URL) -> URL:
        paths = {key: os.path.expanduser(url.query[key]) for key in keys if key in url.query}  # noqa: PTH111
        return url.update_query({key: str(file.absolute().parent / paths[key]) for key in paths})

    try:
        return joined([anchored(url) for url in parse_urls(text)])
    except InvalidInput as error:
        raise InvalidInput(f"{file}: {error}") from None


def tls_context(url: URL) -> ssl.SSLContext:
    """It always checks the certificate and the host name. A private CA replaces the system's."""
    given = url.query
    try:
        # A + that was pasted into a URL arrives as a space.
        inline = base64.b64decode(given.get("cadata", "").replace(" ", "+"), validate=True)
        context = ssl.create_default_context(cafile=given.get("cafile"), cadata=inline or None)
    except (OSError, ValueError) as error:
        source = given.get("cafile", "`cadata` in the broker's URL")
        raise InvalidInput(f"cannot read a CA from {source}: {_cause(error)}") from error
    if certificate := given.get("certfile"):
        files = " and ".join(given[key] for key in ("certfile", "keyfile") if key in given)
        try:
            context.load_cert_chain(certificate, given.get("keyfile"), _refuse_to_prompt)
        except (OSError, ValueError) as error:
            raise InvalidInput(
                f"cannot read a certificate and its key from {files}: {_cause(error)}"
            ) from error
    return context


def _refuse_to_prompt() -> NoReturn:
    raise ValueError("the key is encrypted; store it without a passphrase")


def _cause(error: Exception) -> str:
    if isinstance(error, ssl.SSLError):
        mismatched = getattr(error, "reason", None) == "KEY_VALUES_MISMATCH"
        return "the key is another certificate's" if mismatched else "it must be in PEM form"
    return getattr(error, "strerror", None) or str(error)
