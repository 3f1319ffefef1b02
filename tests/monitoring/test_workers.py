"""A worker's readiness, its GPU's memory, and a private site's budget."""

import asyncio
import signal
import warnings
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import torch
from opacus.accountants import PRVAccountant
from structlog.testing import capture_logs

from fedq._worker import load_site, watched
from fedq_common.concurrency import race
from fedq_common.monitoring.address import parse_address
from fedq_common.transport.rabbit import RabbitTransport
from fedq_coordinator.monitoring.serving import MonitorSettings, monitored
from fedq_coordinator.service.service import ServiceSettings, serve
from fedq_protos.site import Site as SiteSettings
from fedq_worker.stats import WorkerStats
from fedq_worker.trainer.pytorch import devices
from fedq_worker.worker import Worker
from monitoring.probes import READY, aside, server_in
from support.jobs import Job, PuppetJob, trusting
from support.privacy import NOISY
from support.processes import until
from support.proxy import Proxy
from support.sites import CLASSES, Site, SiteJob

ANY_PORT = parse_address("--metrics", "0")


@asynccontextmanager
async def serving(*workers, site=None):
    with capture_logs() as events:
        async with watched(ANY_PORT, site or SiteSettings()) as watched_workers:
            watched_workers += workers
            yield server_in(events)


async def becomes(ask, wanted):
    await until(lambda: aside(lambda: ask() == wanted))


async def test_without_the_broker_a_process_is_healthy_but_not_ready(tmp_path, url):
    async def lose_the_broker(proxy, servers):
        for server in servers:
            await becomes(server.readiness, READY)
        await becomes(lambda: servers[0].scrape()("fedq_site_workers"), 1)
        await proxy.__aexit__()
        for server in servers:
            await becomes(lambda server=server: "the broker at" in server.readiness()[1], True)
            assert (await aside(server.readiness))[0] == 503
            assert (await aside(server.get, "/healthz")).status == 200
        assert (await aside(servers[0].scrape))("fedq_site_workers") is None
        assert (await aside(servers[0].backlog, "pool"))["tasks"] == 0
        assert (await aside(servers[1].scrape))("fedq_worker_ready") == 0

    async with Proxy(url) as proxy:
        worker = Worker(transport := RabbitTransport(proxy.url), trusting("cpu"))
        with capture_logs() as events:
            async with (
                monitored(MonitorSettings(ANY_PORT), ["pool"]) as monitor,
                serving(worker) as its,
            ):
                assert await aside(its.readiness) == (503, "connecting\n")
                await race(
                    lose_the_broker(proxy, [server_in(events), its]),
                    serve(transport, ServiceSettings(tmp_path / "state"), monitor),
                    worker.serve(),
                )


async def test_gpu_memory_comes_from_the_trainer(tmp_path, url, pretend_gpu, with_workers):
    def figures():
        scrape, kinds = server.scrape(), ("allocated", "reserved", "capacity")
        return [scrape("fedq_worker_gpu_memory_bytes", device="cuda:0", kind=k) for k in kinds]

    async def train():
        await worker.warm.wait()
        idle, _, capacity = await aside(figures)
        await Job(tmp_path, rounds=1, model={"form": "recipe"}).run(broker=url)
        allocated, reserved, _ = await aside(figures)
        assert idle + 4 * 83 < allocated <= reserved < capacity == 10**6  # It has 83 weights.

    pretend_gpu.change(capacity=10**6)
    worker = Worker(RabbitTransport(url), trusting("cuda"))

    async with serving(worker) as server:
        await race(train(), worker.serve())


def test_gpu_memory_follows_a_tensor(gpu):
    device = devices.open_device(torch.device(gpu, 0))
    before = devices.gpu_memory(device)

    tensor = torch.empty(2**20, dtype=torch.uint8, device=device)

    after = devices.gpu_memory(device)
    assert after.allocated - before.allocated == tensor.nbytes
    assert after.allocated <= after.reserved < after.capacity


@pytest.mark.processes
async def test_a_site_shows_what_any_of_its_workers_has_spent(tmp_path):
    def epsilon(which):
        return server.scrape()(f"fedq_dataset_epsilon_{which}", site="north", dataset="pets")

    north = Site(tmp_path, "north")
    north.pets |= {"privacy_limit": 8.0, "privacy_delta": 1e-5, "classes": CLASSES}
    del north.pets["test"]
    job = SiteJob(tmp_path / "job", [north.change()], privacy=NOISY)
    accountant = PRVAccountant()
    accountant.history = [(2.0, 8 / 24, 2 * 3)]  # Two epochs of 24 rows in batches of 8.

    async with serving(site=load_site(north.file)) as server:
        await becomes(lambda: (epsilon("spent"), epsilon("limit")), (0, 8))
    await job.run()
    async with serving(site=load_site(north.file)) as server:
        spent = await until(lambda: aside(epsilon, "spent"))

    with warnings.catch_warnings(action="ignore"):
        assert spent == pytest.approx(accountant.get_epsilon(1e-5), abs=0.02)


async def test_several_workers_are_ready_only_together():
    told = [WorkerStats(site="pool"), None, WorkerStats(site="pool", why_unready="draining")]

    async with serving(*(SimpleNamespace(stats=lambda its=its: its) for its in told)) as server:
        readiness, metrics = await aside(server.readiness), await aside(server.scrape)

    assert readiness == (503, "slot 1: starting up\nslot 2: draining\n")
    assert [metrics("fedq_worker_ready", slot=slot) for slot in "012"] == [1, None, 0]


@pytest.mark.slow
async def test_one_command_speaks_for_the_worker_on_each_device(tmp_path, url, fleet):
    job = PuppetJob(tmp_path, [8, 8], rounds=1)
    job.tell(1, "wait")
    parent = fleet.worker(url, "--device=cpu,cpu", "--grace=200", FEDQ_METRICS="0")
    server = server_in([await parent.logs("serving metrics")])
    await becomes(server.readiness, READY)
    running = asyncio.create_task(job.run(broker=url))
    await until(lambda: job.steps(1))

    await becomes(lambda: server.scrape()("fedq_worker_phase_seconds_count", phase="compute"), 1)
    metrics = await aside(server.scrape)
    parent.signal(signal.SIGTERM)
    await becomes(server.readiness, (503, "slot 0: draining\nslot 1: draining\n"))
    job.release()
    await running

    await parent.succeeds()
    assert [metrics("fedq_worker_ready", slot=slot) for slot in "012"] == [1, 1, None]
    assert len(parent.events("serving metrics")) == 1
