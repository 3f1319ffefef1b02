import asyncio
import gc
import json
import os
import sys
from dataclasses import replace

import aio_pika
import pytest
import structlog
import torch
from hypothesis import settings

from fedq._run import local_cluster
from fedq_coordinator.dispatch import enclosures
from fedq_worker.trainer import self_check
from fedq_worker.worker import Worker
from support.pretend_gpu import STARTUP, VARIABLE, PretendGpu
from support.processes import TESTS, Broker, Fleet
from support.thread_host import host_in_thread
from support.wiretap import Wiretap

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Joblib then counts one core, so a run's number of workers never depends on the machine's load.
os.environ["LOKY_MAX_CPU_COUNT"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The service's tests share one cluster, and an operator's one broker, so each kind has one
    process."""
    for item in items:
        if (folder := item.path.parent.name) in ("service", "operating"):
            item.add_marker(pytest.mark.xdist_group(folder))


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks through torch and transformers.


@pytest.fixture
def _all_weights_streamed(monkeypatch):
    """As if they were large."""
    monkeypatch.setattr(enclosures, "SMALL_BYTES", 0)


@pytest.fixture(autouse=True)
def _own_globals(monkeypatch):
    """Runs inside the test process set these, as a command may."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    structlog.contextvars.clear_contextvars()


@pytest.fixture(scope="session")
def shared_broker(tmp_path_factory):
    broker = asyncio.run(Broker(tmp_path_factory.mktemp("broker")).start())
    yield broker
    broker.stop()


@pytest.fixture
async def url(shared_broker):
    """A real RabbitMQ with default settings, and no task left by an earlier test."""
    async with await aio_pika.connect(shared_broker.url) as connection:
        channel = await connection.channel()
        for site in ("pool", "north", "south", "east"):
            await channel.queue_delete(f"tasks.{site}")
    return shared_broker.url


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path)
    yield fleet
    fleet.close()


@pytest.fixture
def wiretap(monkeypatch):
    return Wiretap(monkeypatch)


@pytest.fixture
def pretend_gpu(tmp_path_factory, monkeypatch):
    gpu = PretendGpu(tmp_path_factory.mktemp("gpu"))
    monkeypatch.setenv(VARIABLE, json.dumps(gpu.settings))
    monkeypatch.setenv("PYTHONPATH", f"{STARTUP}{os.pathsep}{TESTS}")
    with gpu.installed():
        yield gpu
    assert gpu.misuses == []


@pytest.fixture
def with_workers(monkeypatch):
    """Change the settings of embedded workers. Their trainers are threads, with no self-check."""
    changes = {"in_process": True}
    monkeypatch.setattr(
        local_cluster, "Worker", lambda link, its: Worker(link, replace(its, **changes))
    )
    monkeypatch.setattr(self_check, "earn_tier", lambda setup, device, announce: setup.tier)
    return changes.update


@pytest.fixture
def any_gpu(request):
    """A real one if there is one."""
    if not torch.cuda.is_available():
        request.getfixturevalue("pretend_gpu")
    return "cuda"


@pytest.fixture
def gpu(any_gpu, with_workers):
    return any_gpu


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else "cpu"


@pytest.fixture(scope="module")
def thread_host():
    with host_in_thread():
        yield
