"""Slow and breaking lines to a real broker. tests/simulation has more, in virtual time."""

import asyncio
import time

import pytest
import torch
from torch.utils.data import TensorDataset

import fedq
from fedq_common.concurrency import race
from support.jobs import BallastJob
from support.proxy import Proxy

CASES = [
    (2, 4, 2),
    pytest.param(20, 2.7, 10, marks=pytest.mark.slow),
    pytest.param(20, 0.25, 10, marks=[pytest.mark.slow, pytest.mark.timeout(3600)]),
]


def report(proxy, megabytes, began):
    ratios = {way: round(size / 1e6 / megabytes, 2) for way, size in proxy.moved.items()}
    print(f"{ratios} times the bytes in {time.monotonic() - began:.0f} s")
    return ratios


@pytest.mark.parametrize(("megabytes", "megabits", "reset_seconds"), CASES)
async def test_a_worker_goes_on_from_what_has_arrived(
    tmp_path, url, fleet, megabytes, megabits, reset_seconds
):
    job = BallastJob(tmp_path, megabytes, round={"clients_per_task": 2})
    async with Proxy(url, megabits=megabits) as proxy:
        await fleet.workers(proxy.url, 1)
        began = time.monotonic()

        await race(job.run(broker=url), proxy.cut_every(reset_seconds))

    assert job.is_exact()
    ratios = report(proxy, megabytes, began)
    # The first try at a stream is lost, which only a large model makes up for.
    assert max(ratios.values()) < (1.3 if megabytes > 10 else 2)


@pytest.mark.parametrize(("megabytes", "megabits", "reset_seconds"), CASES)
async def test_a_submitter_goes_on_from_what_has_arrived(
    tmp_path, url, fleet, megabytes, megabits, reset_seconds
):
    records = TensorDataset(torch.randn(250 * megabytes, 1000), torch.zeros(250 * megabytes).long())
    service = fleet.start("coordinator", "--state", tmp_path / "state", FEDQ_BROKER=url)
    await service.logs("service ready")

    def there_and_back():
        with fedq.connect(proxy.url) as fed:
            return fed.fetch_dataset(fed.send_dataset(records, "records").identifier)

    async with Proxy(url, megabits=megabits) as proxy:
        began = time.monotonic()
        fetched = await race(asyncio.to_thread(there_and_back), proxy.cut_every(reset_seconds))

    assert fetched[-1][0][0].equal(records[-1][0])
    assert max(report(proxy, megabytes, began).values()) < (1.3 if megabytes > 10 else 2)
