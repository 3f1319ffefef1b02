"""Compression shrinks what really crosses the broker, and the history says by how much."""

import numpy as np
import pytest
import torch

from fedq_common.concurrency import race
from fedq_common.transport.rabbit import RabbitTransport
from fedq_worker.trainer import executor
from fedq_worker.trainer.pytorch.client import LocalClient
from fedq_worker.worker import Worker
from support.jobs import Job, PulledJob, trusting
from support.marks import FASHION_MNIST, needs_fashion_mnist

PULL = np.random.default_rng(0).normal(size=1_000_000)
STC = {"name": "fed_stc", "sparsity": 0.99}


@pytest.mark.parametrize(
    ("tables", "limit"),
    [
        ({"compression": {"top_k": 0.01}}, 52_000),
        ({"compression": {"top_k": 0.01, "dtype": "int8"}}, 22_000),
        ({"compression": {"dtype": "bf16"}}, 2_000_200),
        ({"compression": {"dtype": "int8"}}, 1_000_200),
        ({"strategy": STC}, 12_000),
        ({"strategy": "fed_stc"}, 125_200),
        ({"strategy": "fed_scr"}, 4_000_200),
    ],
    ids=str,
)
async def test_a_million_values_take_no_more_than_this(tmp_path, wiretap, tables, limit):
    job = await PulledJob(tmp_path, [PULL], **tables).run()

    assert job.history[0]["bytes_up"] == len(wiretap.content(1, 0)) <= limit
    assert job.history[0].get("bytes_state_up", 0) == len(wiretap.content(1, 0, "state"))


async def test_fed_scr_sends_two_bitmaps_and_the_surviving_block(tmp_path):
    grid = np.full((100, 100), 1e-3)
    grid[::10, ::5] = PULL[:200].reshape(10, 20) / 100 + 1
    strategy = {"name": "fed_scr", "threshold": 0.5}

    job = await PulledJob(tmp_path, [grid.ravel()], shapes=[[100, 100]], strategy=strategy).run()

    assert np.count_nonzero(job.values) == 200
    assert job.history[0]["bytes_up"] < 200 * 4 + 2 * 13 + 120


async def test_a_worker_with_the_last_weights_gets_only_the_change(tmp_path, wiretap):
    job = await PulledJob(tmp_path, [PULL, -PULL / 2], rounds=3, strategy=STC).run()
    # A new command has a new worker, which holds neither weights nor residuals.
    await job.run("rounds=5")

    whole = (job.out / "model.safetensors").stat().st_size
    down = [record["bytes_down"] for record in job.history]
    assert down[0] == down[3] == whole
    assert max(down[1:3] + down[4:]) < 12_000
    assert [record.get("bytes_state_down", 0) // 8_000_000 for record in job.history] == [
        0,
        0,
        0,
        1,
        0,
    ]
    assert wiretap.published == sum(
        record.get(key, 0)
        for record in job.history
        for key in ("bytes_down", "bytes_data", "bytes_state_down")
    )


async def test_a_patch_that_gives_other_bits_is_dropped_for_the_whole(tmp_path, url, monkeypatch):
    expected = await Job(tmp_path / "a", factory="noisy", rounds=3, strategy=STC).run()
    monkeypatch.setattr(executor, "apply_patch", lambda base, patch: base)
    job = Job(tmp_path / "b", factory="noisy", rounds=3, strategy=STC)
    job.change(model={"form": "recipe"})

    await race(job.run(broker=url), Worker(RabbitTransport(url), trusting("cpu")).serve())

    assert job.bits == expected.bits
    whole = job.history[0]["bytes_down"]
    assert job.history[1]["bytes_down"] == whole + expected.history[1]["bytes_down"]


def fashion_job(folder, **tables):
    data = {"train": FASHION_MNIST, "test": FASHION_MNIST, "clients": 10, "shape": [784]}
    job = Job(folder, args={"inputs": 784, "width": 200, "classes": 10}, data=data)
    return job.change(train={"batch_size": 50, "steps": 20}).change(**tables)


@needs_fashion_mnist
async def test_stc_uploads_a_hundredth_of_fed_avg_on_fashion_mnist(tmp_path):
    dense = await fashion_job(tmp_path / "a", round={"clients_per_task": 1}).run()
    sparse = await fashion_job(tmp_path / "b", strategy=STC).run()

    for plain, compressed in zip(dense.history, sparse.history, strict=True):
        assert plain["bytes_up"] >= 100 * compressed["bytes_up"]
    assert sparse.history[1]["test_loss"] < sparse.history[0]["test_loss"]


@pytest.mark.slow
@needs_fashion_mnist
async def test_robust_rules_keep_their_accuracy_when_two_of_ten_send_noise(tmp_path, monkeypatch):
    async def accuracy(name):
        job = fashion_job(tmp_path / str(len(list(tmp_path.iterdir()))), rounds=4, strategy=name)
        return (await job.run()).history[-1]["test_accuracy"]

    def lying(client):
        update = honest(client)
        if client.id not in ("3", "7"):
            return update
        return {name: 3 * torch.randn_like(value) for name, value in update.items()}

    clean, honest = await accuracy("fed_avg_w"), LocalClient.upload
    monkeypatch.setattr(LocalClient, "upload", lying)

    assert clean > 0.7
    assert await accuracy("fed_avg_w") < 0.4
    assert await accuracy("median") > clean - 0.02
    assert await accuracy("trimmed_mean") > clean - 0.02
