"""Real `fedq` processes, and waiting for what they do."""

import asyncio
import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from support import zoo

TESTS = Path(__file__).parent.parent
ALLOWED = [f"--allow=support.zoo:{name}" for name, value in vars(zoo).items() if callable(value)]
FEDQ = [sys.executable, "-m", "fedq"]


def environment(**extra):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FEDQ_")}
    folders = filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)])
    return inherited | {"PYTHONPATH": os.pathsep.join(folders)} | extra


async def until(condition, seconds=120):
    """The condition's first true value. The limit only keeps a failure from hanging."""
    give_up_at = time.monotonic() + seconds
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < give_up_at, "the condition never came true"
        await asyncio.sleep(0.02)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Command:
    def __init__(self, *arguments, folder, program=FEDQ, **variables):
        self._logs = Path(tempfile.mkdtemp(prefix=f"{arguments[0]}-", dir=folder))
        with (self._logs / "out").open("w") as out, (self._logs / "err").open("w") as err:
            self.process = psutil.Popen(
                [*program, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd=self._logs,
                env=environment(**variables),
            )
        self.pid = self.process.pid

    @property
    def stdout(self):
        return (self._logs / "out").read_text()

    @property
    def stderr(self):
        return (self._logs / "err").read_text()

    def events(self, name=None):
        lines = self.stderr.splitlines(keepends=True)
        logged = [json.loads(line) for line in lines if line[0] == "{" and line[-1] == "\n"]
        return [event for event in logged if name in (None, event["event"])]

    async def logs(self, name):
        def logged():
            ended, events = self.has_ended(), self.events(name)
            assert events or not ended, self.stderr
            return events

        return (await until(logged))[-1]

    def has_ended(self):
        return self.process.poll() is not None

    async def status(self, seconds=200):
        await until(self.has_ended, seconds)
        return self.process.returncode

    async def succeeds(self, seconds=200):
        assert await self.status(seconds) == 0, self.stderr[-5000:]

    def signal(self, number):
        with suppress(psutil.NoSuchProcess):
            self.process.send_signal(number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def descendants(self):
        with suppress(psutil.NoSuchProcess):
            return self.process.children(recursive=True)
        return []


class Broker:
    """`fedq broker`, to be killed and started again at will."""

    def __init__(self, folder, settings="", advanced=None, http_api=False):
        self._options = ["--http-api" if http_api else "--no-http-api"]
        self.folder = folder / "node"
        (self.folder / "conf.d").mkdir(parents=True)
        (self.folder / "conf.d" / "test.conf").write_text(settings)
        if advanced:
            (self.folder / "advanced.config").write_text(advanced)

    async def start(self):
        options = "--dir", self.folder, *self._options
        self.command = Command("broker", *options, folder=self.folder.parent)
        await until(lambda: self.command.stdout.endswith("\n") or self.command.has_ended(), 280)
        self.url = self.command.stdout.strip()
        assert self.url, self.command.stderr
        return self

    @property
    def erlang(self):
        return next(each for each in self.command.descendants() if each.name().startswith("beam"))

    async def kill(self, *, wipe=False):
        self.erlang.kill()
        await self.command.status()
        if wipe:
            shutil.rmtree(self.folder / "data")

    def stop(self):
        self.command.signal(signal.SIGTERM)
        self.command.process.wait()

    def control(self, *arguments):
        """rabbitmqctl, for this node."""
        node = self.erlang.environ()
        kept = {name: node[name] for name in ("PATH", "HOME", "ERL_EPMD_PORT", "ERL_EPMD_ADDRESS")}
        scripts = Path(node["RABBITMQ_HOME"] if "RABBITMQ_HOME" in node else self._home(), "sbin")
        command = [scripts / "rabbitmqctl", "-q", "-n", "fedq@localhost", *arguments]
        loopback = {"RABBITMQ_CTL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}"}
        return subprocess.check_output(command, env=kept | loopback, text=True, timeout=100)

    def _home(self):
        return Path(self.command.descendants()[0].cmdline()[-1]).resolve().parent.parent

    def queues(self):
        return self.control("list_queues", "--no-table-headers", "name").split()


class Fleet:
    """Every process that a test starts, so that none outlives it."""

    def __init__(self, folder):
        self.folder = folder
        self.commands = []
        self.brokers = []

    def start(self, *arguments, **options):
        self.commands.append(Command(*arguments, folder=self.folder, **options))
        return self.commands[-1]

    def run(self, job, *options, **more):
        return self.start("run", job.file, "--out", job.out, *options, **more)

    def worker(self, url, *options, **variables):
        return self.start(
            "worker", "--device=cpu", *ALLOWED, *options, FEDQ_BROKER=url, **variables
        )

    async def workers(self, url, count, *options):
        started = [self.worker(url, *options) for _ in range(count)]
        for worker in started:
            await worker.logs("ready")
        return started

    async def broker(self, **settings):
        self.brokers.append(Broker(Path(tempfile.mkdtemp(dir=self.folder)), **settings))
        return await self.brokers[-1].start()

    def close(self):
        for command in self.commands:
            family = command.descendants()
            command.kill()
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        for broker in self.brokers:
            broker.stop()
