"""Clients side by side. The pretend GPU also checks the order of work on streams."""

import random
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from structlog.testing import capture_logs

from fedq_common.strategies import BUILT_IN
from fedq_common.strategies.fed_avg_u import FedAvgU
from fedq_coordinator.rounds.tasks import next_group_size
from fedq_protos.job import RoundSettings
from fedq_worker.trainer.executor import Executor
from fedq_worker.trainer.pytorch import device_cache, graph_recording, lanes
from fedq_worker.trainer.pytorch.cuda_graphs import CapturingStepper
from fedq_worker.trainer.pytorch.group import Group
from support.jobs import Job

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


@pytest.fixture
def eagerly(with_workers):
    async def bits(job):
        """With no graph and no lanes, and with the coordinator doing the whole sum."""
        twin = job_in(job.folder / "eager")
        for number, arrays in enumerate(job.clients):
            twin.save(f"{number}.npz", *arrays)
        with_workers(capture=False, lanes=None)
        await twin.change(**job.tables).run("round.clients_per_task=1", device="cuda")
        return twin.bits

    return bits


@pytest.fixture
def turns(monkeypatch):
    """The lane of each client of a group."""
    taken, lane_for = [], lanes.Lanes.lane_for

    def noting(*arguments):
        taken.append((lane := lane_for(*arguments)).index)
        return lane

    monkeypatch.setattr(lanes.Lanes, "lane_for", noting)
    return taken


def warnings_in(logs):
    return [line["event"] for line in logs if line["log_level"] == "warning"]


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("count", [1, 3, 8])
async def test_lanes_change_no_bit(tmp_path, gpu, with_workers, eagerly, turns, name, count):
    with_workers(lanes=count)
    job = job_in(tmp_path, **JOBS[name])
    job.save("7.npz", *job.clients[2])  # So two lanes read one cached shard.
    job.clients[7] = job.clients[2]

    with capture_logs() as logs:
        await job.run(device=gpu)

    assert warnings_in(logs) == []
    assert turns == [turn % count for turn in range(8)] * 2
    assert job.bits == await eagerly(job)


async def test_lanes_overlap_and_the_host_does_not_wait(
    tmp_path, pretend_gpu, with_workers, monkeypatch
):
    update, train_one, beside = Group._update, Group._train_one, []

    def strictly(group):
        # By the third round, every graph has been checked for the last time.
        torch.cuda.set_sync_debug_mode("error" if len(beside) == 16 else "default")
        try:
            return update(group)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def noting(group, assignment, lane):
        done = train_one(group, assignment, lane)
        with lane.turn():
            beside.append(len(set(pretend_gpu.card.streams_under_way()) - {"main"}))
        return done

    monkeypatch.setattr(Group, "_update", strictly)
    monkeypatch.setattr(Group, "_train_one", noting)
    with_workers(lanes=3)
    with capture_logs() as logs:
        await job_in(tmp_path, rounds=3, train={"optimizer": MOMENTUM}).run(device="cuda")

    assert warnings_in(logs) == []
    assert beside[16:] == [0, 1, 2, 2, 2, 2, 2, 2]


class Smoothing(FedAvgU):
    def local_update(self, client):
        for name, change in super().local_update(client).items():
            client.state.setdefault(name, change).lerp_(change, 0.5)
        return client.state


async def test_a_strategy_may_upload_the_very_tensors_of_its_state(
    tmp_path, monkeypatch, pretend_gpu, with_workers
):
    monkeypatch.setitem(BUILT_IN, "smoothing", Smoothing)
    with_workers(lanes=2)

    await job_in(tmp_path, 4, SIZES[:4], strategy="smoothing", rounds=3).run(device="cuda")

    assert len(pretend_gpu.replays) == 2
    assert pretend_gpu.misuses == []


class Shrinking(FedAvgU):
    def local_update(self, client):
        return {name: each * random.random() for name, each in super().local_update(client).items()}


async def test_a_capture_changes_none_of_a_strategys_draws(
    tmp_path, monkeypatch, gpu, with_workers
):
    monkeypatch.setitem(BUILT_IN, "shrinking", Shrinking)
    bits = []
    for count in (1, 2):
        with_workers(lanes=count)
        job = job_in(tmp_path / str(count), 2, rounds=1, sizes=(16, 16))
        bits.append((await job.change(strategy="shrinking").run(device=gpu)).bits)

    assert bits[0] == bits[1]


@pytest.mark.parametrize(
    ("holder", "name", "flawed", "misuse"),
    [
        (lanes.Lane, "free", lambda lane: None, "_foreach_copy_"),
        (graph_recording, "_own_cublas_workspaces", nullcontext, "a replay"),
    ],
)
async def test_the_pretend_gpu_sees_a_race(
    tmp_path, monkeypatch, pretend_gpu, with_workers, holder, name, flawed, misuse
):
    with_workers(lanes=2)
    monkeypatch.setattr(holder, name, flawed)

    await job_in(tmp_path, 4, [16] * 4).run(device="cuda")

    assert any(each.startswith(misuse) for each in pretend_gpu.misuses)
    pretend_gpu.forget()


@pytest.mark.parametrize(("megabytes", "taken"), [(3, [0] * 4), (9, [0, 1, 2, 0])])
async def test_lanes_take_half_of_the_free_memory(
    tmp_path, monkeypatch, pretend_gpu, with_workers, turns, megabytes, taken
):
    monkeypatch.setattr(CapturingStepper, "captured_bytes", 10**6)
    pretend_gpu.change(capacity=megabytes * 10**6)

    await job_in(tmp_path, 4, SIZES[:4], rounds=1).run(device="cuda")

    assert turns == taken


@pytest.mark.parametrize(("captures", "taken"), [(0, [0] * 8), (1, [0, 1] + [0] * 6)])
async def test_a_step_that_is_not_captured_leaves_one_lane(
    tmp_path, monkeypatch, gpu, eagerly, turns, captures, taken
):
    recorders = iter([graph_recording.record] * captures)
    monkeypatch.setattr(graph_recording, "record", lambda step: next(recorders)(step))

    job = await job_in(tmp_path, 4, SIZES[:4]).run(device=gpu)

    assert turns == taken
    assert job.bits == await eagerly(job)


async def test_after_running_out_of_memory_a_run_goes_on_with_one_lane(
    tmp_path, monkeypatch, gpu, eagerly, turns
):
    def crowded(lane, rule):
        if lane.index == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return stepper(lane, rule)

    stepper = lanes.Lane.stepper
    monkeypatch.setattr(lanes.Lane, "stepper", crowded)
    with capture_logs() as logs:
        job = await job_in(tmp_path, 4, SIZES[:4]).run(device=gpu)

    assert [line["tier"] for line in logs if line["log_level"] == "warning"] == ["graph"]
    assert turns == [0, 1, 2] + [0] * 8
    assert job.bits == await eagerly(job)


async def test_streamed_batches_give_the_bits_of_resident_ones(tmp_path, monkeypatch, gpu):
    resident = await job_in(tmp_path / "resident", 4, SIZES[:4]).run(device=gpu)
    monkeypatch.setattr(device_cache.Streamed, "held", lambda feed, room: None)

    streamed = await job_in(tmp_path / "streamed", 4, SIZES[:4]).run(device=gpu)

    assert streamed.bits == resident.bits


async def test_data_that_overflows_the_cache_costs_no_new_capture(tmp_path, gpu, with_workers):
    with_workers(cache_bytes=2500, lanes=1)  # The model takes 1,660, and the examples 3,904.

    with capture_logs() as logs:
        await job_in(tmp_path).run(device=gpu)

    events = [line["event"] for line in logs]
    assert (events.count("model built"), warnings_in(logs)) == (1, [])
    assert events.count("data loaded") > len(SIZES)


@pytest.mark.parametrize(
    ("clients", "workers", "count", "size"),
    [(4, 2, 8, 2), (48, 1, 8, 8), (48, 1, 3, 2), (48, 1, 0, 1), (3, 4, 8, 1)],
)
def test_groups_of_long_clients_fill_the_lanes_but_idle_no_worker(clients, workers, count, size):
    job = SimpleNamespace(round=RoundSettings(), clients_per_round=clients)

    assert next_group_size(SimpleNamespace(job=job), 60, workers, count) == size


@pytest.mark.parametrize(
    ("clients", "group"), [(50, 1), pytest.param(1000, 32, marks=pytest.mark.slow)]
)
async def test_memory_stays_flat(tmp_path, monkeypatch, gpu, clients, group):
    held, perform = [], Executor.perform

    def measuring(*arguments):
        outcome = perform(*arguments)
        torch.cuda.synchronize()
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
        return outcome

    monkeypatch.setattr(Executor, "perform", measuring)
    job = Job(tmp_path, [16] * clients, "small_cnn", rounds=1, round={"clients_per_task": group})

    await job.change(model={"form": "recipe"}).run(device=gpu)

    (allocated, reserved), (allocated_at_end, reserved_at_end) = held[1], held[-1]
    assert len(held) == -(-clients // group)
    assert allocated_at_end - allocated < 2000 * clients  # Cached examples take 1 kB a client.
    assert reserved_at_end - reserved < 64 * 2**20  # The allocator takes 2 or 20 MiB at a time.
