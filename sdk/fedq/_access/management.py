"""The few calls to RabbitMQ's management API that credentials need. AMQP has none for users."""

import base64
import hashlib
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

from fedq._access.roles import Permissions
from fedq_common.errors import InvalidInput, NotAllowed, one_line
from fedq_common.transport.address import (
    MANAGEMENT_OFFSET,
    port_of,
    tls_context,
    virtual_host,
)
from fedq_common.transport.diagnosis import tls_refusal

_SECONDS = 20


class _Silent(InvalidInput):
    """Another node may answer."""


class Management:
    """A client of RabbitMQ's HTTP API. It keeps nothing, and each call can be repeated."""

    def __init__(self, http: aiohttp.ClientSession, api: URL, node: URL) -> None:
        self._http, self._api, self._admin = http, api, node.user or "guest"
        self._login = aiohttp.encode_basic_auth(self._admin, node.password or "guest")
        self._tls = tls_context(node) if api.scheme == "https" else True
        self._vhost = virtual_host(node)

    async def check(self) -> None:
        if await self._request("GET", "whoami") is None:
            raise _Silent(self._absent("it has no /api/whoami"))
        if await self._request("GET", "vhosts", self._vhost) is None:
            raise InvalidInput(f"the broker has no virtual host {self._vhost!r}")

    async def users(self) -> dict[str, Permissions]:
        """Those with any rights on the virtual host."""
        return {
            each["user"]: Permissions(each["configure"], each["write"], each["read"])
            for each in await self._request("GET", "vhosts", self._vhost, "permissions")
        }

    async def is_used_elsewhere(self, login: str) -> bool:
        """For anything but AMQP on this virtual host."""
        user = await self._request("GET", "users", login)
        rights = await self._request("GET", "users", login, "permissions") if user else []
        return bool(user and user["tags"]) or any(each["vhost"] != self._vhost for each in rights)

    async def exists(self, login: str) -> bool:
        return await self._request("GET", "users", login) is not None

    async def put_user(self, login: str, password: str, permissions: Permissions) -> None:
        # Hashed as RabbitMQ would, so that the password itself crosses no network.
        salt = secrets.token_bytes(4)
        digest = base64.b64encode(salt + hashlib.sha256(salt + password.encode()).digest())
        user = {
            "password_hash": digest.decode(),
            "hashing_algorithm": "rabbit_password_hashing_sha256",
            "tags": "",
        }
        await self._request("PUT", "users", login, body=user)
        await self._request("PUT", "permissions", self._vhost, login, body=permissions._asdict())

    async def delete_user(self, login: str) -> None:
        """The broker closes its connections."""
        await self._request("DELETE", "users", login)

    async def _request(self, method: str, *path: str, body: object = None) -> Any:
        """None for what does not exist."""
        steps = "/".join(quote(step, safe="") for step in path)
        try:
            async with self._http.request(
                method,
                URL(f"{str(self._api).rstrip('/')}/api/{steps}", encoded=True),
                json=body,
                headers={"Authorization": self._login},
                ssl=self._tls,
                allow_redirects=False,
            ) as answer:
                if answer.status == HTTPStatus.UNAUTHORIZED:
                    raise NotAllowed(
                        f"the broker's HTTP API at {self._api} turned {self._admin!r} down: the "
                        "password is wrong, or that user lacks the tag `administrator`"
                    )
                if answer.status == HTTPStatus.NOT_FOUND and method != "PUT":
                    return None
                if answer.status >= HTTPStatus.MULTIPLE_CHOICES:
                    text = await answer.text(errors="replace")
                    raise InvalidInput(f"{self._api} answered {answer.status}: {text:.300}")
                return await answer.json() if method == "GET" else None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            if reason := tls_refusal(error):
                raise InvalidInput(f"cannot use the HTTP API at {self._api}: {reason}") from error
            raise _Silent(self._absent(one_line(error))) from error

    def _absent(self, reason: str) -> str:
        return (
            f"cannot reach the broker's HTTP API at {self._api} ({reason}). Turn it on with "
            "`rabbitmq-plugins enable rabbitmq_management`, or give its address with --management"
        )


@asynccontextmanager
async def management_of(nodes: list[URL], address: str | None) -> AsyncIterator[Management]:
    """On the first node that answers, as the user in its URL."""
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_SECONDS)) as http:
        for node in nodes:
            management = Management(http, _parse(address) if address else _usual_api(node), node)
            try:
                await management.check()
                break
            except _Silent:
                if address or node is nodes[-1]:
                    raise
        yield management


def _usual_api(node: URL) -> URL:
    scheme = "https" if node.scheme == "amqps" else "http"
    try:
        return URL.build(
            scheme=scheme, host=node.host or "", port=port_of(node) + MANAGEMENT_OFFSET
        )
    except ValueError:
        raise InvalidInput("give the address of the broker's HTTP API with --management") from None


def _parse(address: str) -> URL:
    with suppress(ValueError):
        url = URL(address)
        if url.scheme in ("http", "https") and url.host and not set(address) & set("@?#"):
            return url
    raise InvalidInput("--management must be like https://host:15671, with no user or password")
