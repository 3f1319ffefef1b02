import asyncio
import gc
import sys

import aio_pika
import pytest
import structlog
import torch
from hypothesis import settings

from support.processes import Broker, Fleet
from support.wiretap import Wiretap

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The service's tests share one cluster, and an operator's one broker, so each kind has one
    process."""
    for item in items:
        if (folder := item.path.parent.name) in ("service", "operating"):
            item.add_marker(pytest.mark.xdist_group(folder))


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks through torch and transformers.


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
        for site in ("pool", "north", "south"):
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
