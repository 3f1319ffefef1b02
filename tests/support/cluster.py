"""A service, its workers and its users, on a virtual host of their own."""

import asyncio
import base64
import hashlib
import json
import time

from yarl import URL

import fedq
from fedq_common.transport.interface import LinkLost
from fedq_common.transport.rabbit import RabbitTransport
from support.processes import Fleet, until

_HOST = "service-tests"
_PASSWORD = "only-on-loopback"
_EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}
# All that somebody who submits work needs.
_CALLS_ONLY = {"configure": "^$", "write": "^service$", "read": "^$"}
_RIGHTS = {"platform": _EVERYTHING} | dict.fromkeys(["ada", "bob", "ops"], _CALLS_ONLY)


def wait_for(condition):
    """`until`, for tests that have no event loop."""
    give_up_at = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < give_up_at, "the condition never came true"
        time.sleep(0.02)
    return value


def stored_bytes(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "sqlite" not in path.name)
    return sum({path.stat().st_ino: path.stat().st_size for path in files}.values())


class Cluster:
    """`ops` is an administrator. The pool's two workers have the default policy."""

    def __init__(self, broker, folder, site):
        self._broker, self._site = broker, site
        self.fleet, self.state = Fleet(folder), folder / "state"

    def url(self, user):
        url = URL(self._broker.url).with_user(user).with_password(_PASSWORD)
        return str(url.with_path(_HOST))

    def connect(self, user):
        return fedq.connect(self.url(user), timeout=120)

    async def start(self):
        self._add_users()
        await until(self._admits_users)
        self.start_coordinator()
        options = [(), (), (f"--config={self._site.file}",)]
        url = self.url("platform")
        self.workers = [
            self.fleet.start("worker", "--device=cpu", *each, FEDQ_BROKER=url) for each in options
        ]
        await self.coordinator.logs("service ready")
        for worker in self.workers:
            await worker.logs("ready")
        return self

    def start_coordinator(self):
        options = "--state", self.state, "--admin=ops", "--site=north", "--site=south"
        self.coordinator = self.fleet.start(
            "coordinator", *options, FEDQ_BROKER=self.url("platform")
        )

    def cut_connections(self):
        self._broker.control("close_all_connections", "-p", _HOST, "cut by a test")

    def _add_users(self):
        salt = b"salt"
        digest = base64.b64encode(salt + hashlib.sha256(salt + _PASSWORD.encode()).digest())
        login = {"password_hash": digest.decode(), "tags": []}
        login["hashing_algorithm"] = "rabbit_password_hashing_sha256"
        definitions = {
            "vhosts": [{"name": _HOST}],
            "users": [{"name": user, **login} for user in _RIGHTS],
            "permissions": [{"user": user, "vhost": _HOST, **its} for user, its in _RIGHTS.items()],
        }
        (file := self.fleet.folder / "definitions.json").write_text(json.dumps(definitions))
        self._broker.control("import_definitions", file)

    async def _admits_users(self):
        try:
            for user in _RIGHTS:
                await (await RabbitTransport(self.url(user)).caller_link()).close()
        except LinkLost:
            return await asyncio.sleep(0.2, False)
        return True
