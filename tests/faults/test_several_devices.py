"""A worker on each device from one command. Here each device is the CPU."""

import asyncio
import signal

import psutil
import pytest

from fedq._run.local_cluster import ClusterSettings
from fedq_common.errors import InvalidInput
from support.guarded import invoke
from support.jobs import PuppetJob
from support.processes import is_running, until


def devices(device, workers):
    return [each for _, each in ClusterSettings(None, workers, device, "info").placements(["pool"])]


def test_a_run_spreads_its_workers_over_the_gpus(pretend_gpu):
    pretend_gpu.change(names=["H100", "T4", "H100"])
    assert devices("auto", None) == ["auto:0"]
    assert devices("auto", 3) == ["auto:0", "auto:2", "auto:0"]
    assert devices("cuda", 3) == ["cuda:0", "cuda:2", "cuda:0"]
    assert devices("all", None) == ["cuda:0", "cuda:1", "cuda:2"]
    assert devices("cuda:2,cuda:1", None) == ["cuda:2", "cuda:1"]
    assert devices("cuda:1", 2) == ["cuda:1", "cuda:1"]
    with pytest.raises(InvalidInput, match=r"cuda:3 was asked for, but .* finds 3"):
        devices("cuda:0,cuda:3", None)
    pretend_gpu.change(fault="old driver")
    assert devices("auto", 2) == ["auto:0", "auto:0"]
    pretend_gpu.change(names=[])
    assert devices("auto", 2) == ["cpu", "cpu"]
    with pytest.raises(InvalidInput, match=r"--device all .* finds no CUDA GPU"):
        devices("all", None)


def test_lanes_are_refused_on_the_cpu():
    options = "--broker=amqp://127.0.0.1:1", "--device=cpu,cpu", "--lanes=4"

    assert "--lanes 4 needs a GPU" in invoke("worker", *options, status=2)


@pytest.mark.slow
async def test_the_workers_of_one_command_are_replaced_and_drain_together(tmp_path, url, fleet):
    job = PuppetJob(tmp_path, rounds=1)
    job.tell(1, "wait", once=True)
    parent = fleet.worker(url, "--device=cpu,cpu", "--grace=200")
    await until(lambda: len(parent.events("ready")) == 2)
    parent.process.children()[0].kill()
    await until(lambda: len(parent.events("ready")) == 3)
    running = asyncio.create_task(job.run(broker=url))
    ((pid, _),) = await until(lambda: job.steps(1))
    await until(lambda: len(job.steps(0)) == 3 and len(job.steps(2)) == 2)
    family = parent.descendants()

    psutil.Process(pid).send_signal(signal.SIGTERM)  # As a service manager does, to them all.
    parent.signal(signal.SIGTERM)
    await until(lambda: [child.pid for child in parent.process.children()] == [pid])
    job.release()
    await running

    await parent.succeeds()
    assert not parent.events("handing the task back")
    assert len(job.steps(1)) == 5
    await until(lambda: not any(map(is_running, family)))
