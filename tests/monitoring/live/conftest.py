"""One service and one pool worker, both watched. The private site `south` never has a worker."""

import asyncio
from contextlib import closing

import aio_pika
import pytest

from fedq._api.run import Run
from fedq._api.service_client import ServiceClient
from fedq._api.submit import submit_job
from fedq._run.job_file import load_job
from monitoring.probes import READY, server_in
from monitoring.puppets import PRIVATE_PUPPET
from support.cluster import wait_for
from support.processes import Fleet


class Watched:
    def __init__(self, url, fleet, line):
        self.url, self.line, self.tensorboard = url, line, fleet.folder / "tensorboard"
        self._processes = (
            fleet.start(
                *("coordinator", "--state", fleet.folder / "state", "--site=south", "--metrics=0"),
                *("--status-page=0", "--tensorboard", self.tensorboard),
                FEDQ_BROKER=url,
            ),
            fleet.worker(url, "--metrics=0", f"--allow={PRIVATE_PUPPET}"),
        )
        self.coordinator, self.worker = map(self._server, self._processes)
        self.page = self._server(self._processes[0], "the status page")
        wait_for(lambda: self.coordinator.readiness() == self.worker.readiness() == READY)
        wait_for(lambda: self.coordinator.scrape()("fedq_site_workers", site="pool") == 1)
        self.at_start = self.coordinator.scrape()

    def _server(self, process, what="metrics"):
        wait_for(lambda: process.has_ended() or server_in(process.events(), what))
        assert not process.has_ended(), process.stderr
        return server_in(process.events(), what)

    def submit(self, job, name=None):
        settings = load_job(job.file, [])
        return Run(self.line, submit_job(self.line, settings, job.file, name, progress=False))

    def finish(self, run):
        wait_for(lambda: run.state != "running")
        return run

    def libraries_of_worker(self):
        return " ".join(each.path for each in self._processes[1].process.memory_maps())

    def errors(self):
        return [
            each for its in self._processes for each in its.events() if each["level"] == "error"
        ]


async def _forget_earlier_tasks(url):
    async with await aio_pika.connect(url) as connection:
        await (await connection.channel()).queue_delete("tasks.pool")


@pytest.fixture(scope="package")
def watched(shared_broker, tmp_path_factory):
    asyncio.run(_forget_earlier_tasks(url := shared_broker.url))
    fleet = Fleet(tmp_path_factory.mktemp("watched"))
    with closing(fleet), closing(ServiceClient.to_broker(url, 120)) as line:
        yield (watched := Watched(url, fleet, line))
        assert not watched.errors()
