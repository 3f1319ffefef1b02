"""Clients side by side. On the CPU, stand-ins check the logic and the order of work on streams."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from structlog.testing import capture_logs

from fedq._run import crew
from fedq_common.strategies import BUILT_IN
from fedq_common.strategies.fed_avg_u import FedAvgU
from fedq_worker.trainer import lanes, workbench
from fedq_worker.trainer.executor import Executor
from fedq_worker.trainer.graphs import CapturingStepper
from fedq_worker.trainer.group import Group
from fedq_worker.trainer.stepper import Stepper
from fedq_worker.worker import Worker
from support.jobs import Job
from support.marks import needs_gpu
from support.mock_gpu import OperatorTape, WatchedStreams

SIZES = (20, 17, 16, 9, 24, 16, 12, 8)
MOMENTUM = {"name": "sgd", "lr": 0.1, "momentum": 0.9}
JOBS = {
    "fed_avg": {"train": {"optimizer": MOMENTUM}},
    "stateful": {
        "strategy": "scaffold",
        "train": {"optimizer": "adam", "keep_optimizer_state": True},
        "personal": {"batch_norm": True},
    },
}


def job_in(folder, group=8, sizes=SIZES, **tables):
    job = Job(folder, sizes, "noisy", round={"clients_per_task": group}, **tables)
    return job.change(model={"form": "recipe"})


def with_workers(monkeypatch, **changes):
    monkeypatch.setattr(crew, "Worker", lambda link, its: Worker(link, replace(its, **changes)))


async def eagerly(job, monkeypatch, device="cpu"):
    """With no graph and no lanes, and with the coordinator doing the whole sum."""
    twin = job_in(job.folder / "eager")
    for number, arrays in enumerate(job.clients):
        twin.save(f"{number}.npz", *arrays)
    with monkeypatch.context() as patch:
        patch.setattr(lanes, "stepper_for", partial(Stepper, fused=True))
        await twin.change(**job.tables).run("round.clients_per_task=1", device=device)
    return twin.bits


@pytest.fixture
def streams(monkeypatch):
    streams, perform, read = WatchedStreams(), Executor.perform, workbench.Workbench.tensors

    def sent(bench, blob, into=None):
        return streams.send(read(bench, blob))

    def watched(executor, task):
        if len(task.clients) == 1:
            return perform(executor, task)
        with streams:
            return perform(executor, task)

    monkeypatch.setattr(Executor, "perform", watched)
    monkeypatch.setattr(workbench.Workbench, "tensors", sent)
    monkeypatch.setattr(workbench, "streams_of", lambda device: streams)
    monkeypatch.setattr(lanes, "stepper_for", partial(CapturingStepper, record=OperatorTape))
    return streams


def lanes_taken(streams):
    return [index for index, _ in streams.turns]


@pytest.mark.parametrize("name", JOBS)
async def test_lanes_overlap_without_a_race_and_change_no_bit(tmp_path, monkeypatch, streams, name):
    streams.lanes = 3
    job = job_in(tmp_path, **JOBS[name])
    job.save("7.npz", *job.clients[2])  # So two lanes read one cached shard.
    job.clients[7] = job.clients[2]

    await job.run()

    assert streams.races == []
    assert lanes_taken(streams) == [0, 1, 2, 0, 1, 2, 0, 1] * 2
    assert [beside for _, beside in streams.turns[8:]] == [0, 1, 2, 2, 2, 2, 2, 2]
    assert job.bits == await eagerly(job, monkeypatch)


class Smoothing(FedAvgU):
    def local_update(self, client):
        for name, change in super().local_update(client).items():
            client.state.setdefault(name, change).lerp_(change, 0.5)
        return client.state


async def test_a_strategy_may_upload_the_very_tensors_of_its_state(tmp_path, monkeypatch, streams):
    monkeypatch.setitem(BUILT_IN, "smoothing", Smoothing)
    streams.lanes = 2

    await job_in(tmp_path, 4, SIZES[:4], strategy="smoothing").run()

    assert streams.races == []


class Shrinking(FedAvgU):
    def local_update(self, client):
        return {name: each * random.random() for name, each in super().local_update(client).items()}


async def test_a_capture_changes_none_of_a_strategys_draws(tmp_path, monkeypatch, streams):
    monkeypatch.setitem(BUILT_IN, "shrinking", Shrinking)
    bits = []
    for streams.lanes in (1, 2):
        job = job_in(tmp_path / str(streams.lanes), 2, rounds=1, sizes=(16, 16))
        bits.append((await job.change(strategy="shrinking").run()).bits)

    assert bits[0] == bits[1]


async def test_the_watch_sees_a_lane_that_does_not_wait(tmp_path, monkeypatch, streams):
    streams.lanes = 2
    monkeypatch.setattr(lanes.Lane, "release", lambda lane: None)

    await job_in(tmp_path, 4, SIZES[:4], rounds=1).run()

    assert any("_foreach_copy_" in race for race in streams.races)


@pytest.mark.parametrize(("megabytes", "taken"), [(3, [0] * 4), (9, [0, 1, 2, 0])])
async def test_lanes_take_half_of_the_free_memory(tmp_path, monkeypatch, streams, megabytes, taken):
    monkeypatch.setattr(CapturingStepper, "captured_bytes", 10**6)
    monkeypatch.setattr(lanes, "unreserved_bytes", lambda device: megabytes * 10**6)

    await job_in(tmp_path, 4, SIZES[:4], rounds=1).run()

    assert lanes_taken(streams) == taken


@pytest.mark.parametrize(("captures", "taken"), [(0, [0] * 8), (1, [0, 1] + [0] * 6)])
async def test_a_step_that_is_not_captured_leaves_one_lane(
    tmp_path, monkeypatch, streams, captures, taken
):
    recorders = iter([OperatorTape] * captures)
    stepper = partial(CapturingStepper, record=lambda step: next(recorders)(step))
    monkeypatch.setattr(lanes, "stepper_for", stepper)

    job = await job_in(tmp_path, 4, SIZES[:4]).run()

    assert lanes_taken(streams) == taken
    assert job.bits == await eagerly(job, monkeypatch)


async def test_after_running_out_of_memory_a_run_goes_on_with_one_lane(
    tmp_path, monkeypatch, streams
):
    def crowded(replica, rule):
        if streams.current == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return CapturingStepper(replica, rule, OperatorTape)

    monkeypatch.setattr(lanes, "stepper_for", crowded)
    with capture_logs() as logs:
        job = await job_in(tmp_path, 4, SIZES[:4]).run()

    warnings = [line["event"] for line in logs if line["log_level"] == "warning"]
    assert warnings == ["out of memory, so this run goes on with one lane"]
    assert lanes_taken(streams) == [0, 1, 2] + [0] * 8
    assert streams.races == []
    assert job.bits == await eagerly(job, monkeypatch)


@needs_gpu
@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("count", [1, 8])
async def test_on_a_gpu_lanes_give_the_bits_of_eager_steps(tmp_path, monkeypatch, name, count):
    with_workers(monkeypatch, lanes=count)
    job = job_in(tmp_path, 32, [400 + 3 * client for client in range(32)], **JOBS[name])

    with capture_logs() as logs:
        await job.run(device="cuda")

    assert not [line for line in logs if line["log_level"] == "warning"]
    assert sum(line["event"] == "lane opened" for line in logs) == count - 1
    assert job.bits == await eagerly(job, monkeypatch, "cuda")


@needs_gpu
async def test_on_a_gpu_streamed_batches_give_the_bits_of_resident_ones(tmp_path, monkeypatch):
    resident = await job_in(tmp_path / "resident").run(device="cuda")
    monkeypatch.setattr(workbench.Streamed, "held", lambda feed, room: None)

    assert (await job_in(tmp_path / "streamed").run(device="cuda")).bits == resident.bits


@needs_gpu
async def test_the_host_does_not_wait_for_a_gpu_between_clients(tmp_path, monkeypatch):
    update, calls = Group._update, []

    def strictly(group):
        calls.append(group)
        torch.cuda.set_sync_debug_mode("error" if len(calls) > 1 else "default")
        try:
            return update(group)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Group, "_update", strictly)

    await job_in(tmp_path, train={"optimizer": MOMENTUM}).run(device="cuda")

    assert len(calls) == 2


@needs_gpu
async def test_gpu_memory_stays_flat_over_a_thousand_clients(tmp_path, monkeypatch):
    held, perform = [], Executor.perform

    def measuring(executor, task):
        outcome = perform(executor, task)
        torch.cuda.synchronize()
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
        return outcome

    monkeypatch.setattr(Executor, "perform", measuring)
    job = Job(tmp_path, [16] * 1000, "small_cnn", rounds=1, round={"clients_per_task": 32})

    await job.change(model={"form": "recipe"}).run(device="cuda")

    (allocated, reserved), (allocated_at_end, reserved_at_end) = held[1], held[-1]
    assert len(held) == 32
    assert allocated_at_end - allocated < 2_000_000  # Cached examples take 1 kB a client.
    assert reserved_at_end - reserved < 64 * 2**20  # The allocator takes 2 or 20 MiB at a time.
