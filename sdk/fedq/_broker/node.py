"""One RabbitMQ node, with all its files in one folder and all its ports on loopback."""

import asyncio
import fcntl
import os
import random
import secrets
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NoReturn

import structlog
from platformdirs import user_data_path
from pydantic import BaseModel, Field, ValidationError

from fedq._broker import keeper
from fedq._broker.install import Installation, find_rabbitmq
from fedq_common.concurrency import race
from fedq_common.errors import FedqError, InvalidInput
from fedq_common.files import replacing
from fedq_common.transport.address import MANAGEMENT_OFFSET

log = structlog.get_logger()

_LOOPBACK = "127.0.0.1"
_USER = "fedq"
_START_SECONDS = 120
# Long enough for the node of a killed owner to have stopped.
_LOCK_SECONDS = 8
# With the HTTP API's above them, still below the range of outgoing connections, one of which
# could take a port between runs.
_PORTS = range(12000, 12000 + MANAGEMENT_OFFSET)


def _is_free(port: int) -> bool:
    with suppress(OSError, OverflowError), socket.create_server((_LOOPBACK, port)):
        return True
    return False


def _free_port(*spoken_for: int) -> int:
    # Its own generator: the global one may have been seeded, and the system's is slow.
    ports = random.Random().sample(_PORTS, len(_PORTS))
    return next(port for port in ports if port not in spoken_for and _is_free(port))


class _Identity(BaseModel):
    """What makes a folder's URL the same every time."""

    port: int = Field(default_factory=_free_port)
    password: str = Field(default_factory=lambda: secrets.token_hex(16))


class Node:
    """Owns the node's processes, which end with this one. Its queues last in its folder."""

    def __init__(
        self, folder: Path, installation: Installation, port: int | None, lock: int
    ) -> None:
        self._folder, self._installation, self._lock = folder, installation, lock
        self._keeper: asyncio.subprocess.Process | None = None
        saved = folder / "identity.json"
        try:
            identity = _Identity.model_validate_json(saved.read_bytes() if saved.exists() else "{}")
        except ValidationError as error:
            raise InvalidInput(f"{saved} is damaged; choose another --dir") from error
        identity.port = self.port = port or identity.port
        self.url = f"amqp://{_USER}:{identity.password}@{_LOOPBACK}:{self.port}/"
        if not _is_free(self.port):
            raise InvalidInput(f"port {self.port} is in use or not allowed; choose another --port")
        self._write_private(saved.name, identity.model_dump_json())
        self._write_private("enabled_plugins", "[].\n")
        self._write_private("rabbitmq-env.conf", "")
        self._write_private(
            "fedq.conf",
            f"listeners.tcp.1 = {_LOOPBACK}:{self.port}\n"
            f"default_user = {_USER}\n"
            f"default_pass = {identity.password}\n",
        )

    def enable_management(self) -> None:
        """The HTTP API through which `fedq site` and `fedq user` manage credentials."""
        if not _is_free(port := self.port + MANAGEMENT_OFFSET):
            raise InvalidInput(
                f"port {port}, for the HTTP API, is in use or not allowed; "
                "choose another --port, or give --no-http-api"
            )
        self._write_private("enabled_plugins", "[rabbitmq_management].\n")
        self._write_private(
            "fedq.conf",
            (self._folder / "fedq.conf").read_text()
            + f"management.tcp.ip = {_LOOPBACK}\n"
            + f"management.tcp.port = {port}\n",
        )

    def _write_private(self, name: str, text: str) -> None:
        with replacing(self._folder / name) as draft:
            draft.touch(mode=0o600)
            draft.write_text(text)

    def _environment(self) -> dict[str, str]:
        folder, erlang_port = self._folder, _free_port(self.port)
        return {
            "PATH": f"{self._installation.epmd.parent}{os.pathsep}{os.environ.get('PATH', '')}",
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "RABBITMQ_NODENAME": "fedq@localhost",
            "RABBITMQ_CONFIG_FILE": str(folder / "fedq.conf"),
            "RABBITMQ_CONFIG_FILES": str(folder / "conf.d"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "advanced.config"),
            "RABBITMQ_CONF_ENV_FILE": str(folder / "rabbitmq-env.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "log"),
            "RABBITMQ_PID_FILE": str(folder / "rabbitmq.pid"),
            "RABBITMQ_DIST_PORT": str(erlang_port),
            "ERL_EPMD_PORT": str(_free_port(self.port, erlang_port)),
            "ERL_EPMD_ADDRESS": _LOOPBACK,
            "ERL_CRASH_DUMP": os.devnull,
            # Idle schedulers must not spin: the node shares its cores with the training.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} "
                "+sbwt none +sbwtdcpu none +sbwtdio none"
            ),
        }

    async def start(self) -> None:
        programs = self._installation.epmd, self._installation.server
        with (self._folder / "output.log").open("wb") as output:
            self._keeper = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", keeper.__file__, *programs),
                stdin=asyncio.subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=self._folder,
                env=self._environment(),
                start_new_session=True,
                # The folder stays locked until the node is gone, even if this process is killed.
                pass_fds=[self._lock],
            )
        try:
            async with asyncio.timeout(_START_SECONDS):
                await race(self._listening(), self.fail_when_stopped())
        except TimeoutError:
            raise self._failure(f"did not start in {_START_SECONDS} s") from None

    async def _listening(self) -> None:
        while True:
            with suppress(OSError):
                _, writer = await asyncio.open_connection(_LOOPBACK, self.port)
                return writer.close()
            await asyncio.sleep(0.1)

    async def _stopped(self) -> None:
        assert self._keeper
        await self._keeper.wait()

    async def fail_when_stopped(self) -> NoReturn:
        await self._stopped()
        raise self._failure("stopped")

    async def restart_when_stopped(self) -> NoReturn:
        while True:
            await self._stopped()
            log.warning("the local broker stopped; starting it again")
            await self.start()

    def _failure(self, what: str) -> FedqError:
        lines = (self._folder / "output.log").read_text(errors="replace").strip().splitlines()
        return FedqError("\n".join([f"RabbitMQ {what}. Its last output:", *lines[-12:]]))

    def kill(self) -> None:
        if self._keeper and self._keeper.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._keeper.pid, signal.SIGKILL)

    async def stop(self) -> None:
        if self._keeper and self._keeper.stdin:
            self._keeper.stdin.close()
            await self._keeper.wait()


@asynccontextmanager
async def running_node(
    folder: Path, port: int | None = None, *, management: bool = False, keeps_queues: bool = True
) -> AsyncIterator[Node]:
    folder = folder.resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise InvalidInput(f"cannot use {folder}: {error.strerror}") from error
    with lock:
        await _acquire(lock.fileno(), folder)
        node = Node(folder, await find_rabbitmq(), port, lock.fileno())
        if management:
            node.enable_management()
        try:
            await node.start()
            yield node
        finally:
            if not keeps_queues:  # A clean stop takes seconds.
                node.kill()
            await node.stop()


async def _acquire(lock: int, folder: Path) -> None:
    for _ in range(_LOCK_SECONDS * 10):
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        await asyncio.sleep(0.1)
    raise InvalidInput(f"another broker is using {folder}")


async def serve_until_stopped(folder: Path | None, port: int | None, *, management: bool) -> None:
    folder = folder or user_data_path("fedq") / "broker"
    with suppress(asyncio.CancelledError):  # A signal is the ordinary way to stop.
        async with running_node(folder, port, management=management) as node:
            print(node.url, flush=True)
            log.info("broker ready; stop it with Ctrl-C", port=node.port)
            await node.fail_when_stopped()
