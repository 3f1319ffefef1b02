"""A service with its page, in the test's own process, where it stops and starts at once."""

import asyncio
import json
from contextlib import asynccontextmanager, closing, suppress

from typer.testing import CliRunner

from fedq._api.run import Run
from fedq._api.service_client import ServiceClient
from fedq._api.submit import submit_job
from fedq._cli import app
from fedq._cli.monitoring import monitor_settings
from fedq._run.job_file import load_job
from fedq_common.concurrency import task_group
from fedq_common.transport.rabbit import RabbitTransport
from fedq_coordinator.monitoring.serving import monitored
from fedq_coordinator.service.service import ServiceSettings, serve
from monitoring.probes import aside, taken_port


@asynccontextmanager
async def in_background(work):
    async with task_group() as group:
        task = group.create_task(work)
        yield
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


class Service:
    """Its page keeps its port across restarts."""

    def __init__(self, url, folder):
        self.url, self._state = url, folder / "service"
        with taken_port() as free:
            self._port = free.getsockname()[1]
        self.page = f"http://127.0.0.1:{self._port}"

    def starting(self):
        """The page alone, as it is while torch loads."""
        return monitored(monitor_settings(None, str(self._port), None), ["pool", "south"])

    def serving(self, monitor, url=None):
        settings = ServiceSettings(self._state, sites=("south",))
        return in_background(serve(RabbitTransport(url or self.url), settings, monitor))

    @asynccontextmanager
    async def running(self):
        async with self.starting() as monitor, self.serving(monitor):
            with closing(ServiceClient.to_broker(self.url, 120)) as self.line:
                yield self

    async def submit(self, job):
        settings = load_job(job.file, [])
        info = await aside(submit_job, self.line, settings, job.file, None, progress=False)
        return Run(self.line, info)

    async def workers(self, *options):
        """What `fedq workers` prints."""
        result = await aside(CliRunner().invoke, app, ["workers", "--broker", self.url, *options])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in options else result.stdout
