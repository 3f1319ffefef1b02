"""A trainer earns its tier, and a GPU that fails earns less."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from structlog.testing import capture_logs

from fedq._doctor import benchmark
from fedq._doctor.workloads import cnn
from fedq_common.errors import InvalidInput
from fedq_worker import supervisor
from fedq_worker.supervisor import Supervisor
from fedq_worker.trainer_protocol import Setup
from support.guarded import invoke

pytestmark = pytest.mark.processes


@pytest.fixture
async def start(tmp_path):
    started = []

    async def start(device="cuda", *, in_process=True, **more):
        setup = Setup(
            device=device, cache_bytes=0, scratch=str(tmp_path), log_level="error", **more
        )
        started.append(trainer := Supervisor(setup, in_process=in_process))
        return await trainer.ready(), trainer

    yield start
    for trainer in started:
        await trainer.stop()


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla V100, 7.0, 535.54'")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")


async def test_a_sound_gpu_earns_the_lanes_once(pretend_gpu, start):
    environment, trainer = await start()

    assert (environment.tier, trainer.failed_checks) == ("lanes", [])
    assert len(pretend_gpu.replays) == 8
    pretend_gpu.forget()
    await trainer.stop()
    assert (await trainer.ready()).tier == "lanes"
    assert not pretend_gpu.replays


@pytest.mark.parametrize(
    ("fault", "tier", "reason"),
    [
        ("wrong lanes", "graph", "clients side by side end otherwise"),
        ("wrong replays", "eager", "captured steps of sgd differ"),
    ],
)
async def test_one_wrong_bit_costs_a_tier(pretend_gpu, start, fault, tier, reason):
    pretend_gpu.change(fault=fault)

    with capture_logs() as logs:
        environment, _ = await start(lanes=3)

    (warning,) = [line for line in logs if line["log_level"] == "warning"]
    assert environment.tier == tier
    assert reason in warning["reason"]


async def test_a_crash_costs_a_tier(pretend_gpu, start):
    pretend_gpu.change(fault="crashing replays")

    environment, trainer = await start(in_process=False)

    assert environment.tier == "eager"
    assert trainer.failed_checks == [
        "cuda:0 failed the check of the tier graph: the trainer process died: Killed"
    ]


async def test_a_hang_costs_a_tier(pretend_gpu, start, monkeypatch):
    pretend_gpu.change(fault="hanging replays")
    monkeypatch.setitem(supervisor._CHECK_SECONDS, "graph", 2)

    environment, trainer = await start(in_process=False)

    assert environment.tier == "eager"
    assert trainer.failed_checks == ["cuda:0 failed the check of the tier graph: it hung for 2 s"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("old driver", "The NVIDIA driver on your system is too old"),
        ("no kernels", "no kernel image is available"),
        ("wrong kernels", "training with sgd differs from the CPU's"),
    ],
)
async def test_an_unusable_gpu_gets_one_line_or_with_auto_the_cpu(
    pretend_gpu, start, nvidia_smi, fault, reason
):
    pretend_gpu.change(fault=fault)

    with pytest.raises(InvalidInput, match=f"^cuda:0 cannot be used: .*{reason}") as refused:
        await start("cuda")
    with capture_logs() as logs:
        environment, _ = await start("auto")

    (line,) = str(refused.value).splitlines()
    assert f"torch {torch.__version__} is built for" in line
    assert "Tesla V100 (sm_70, driver 535.54)" in line
    assert environment.device.startswith("cpu")
    (warning,) = [each for each in logs if each["log_level"] == "warning"]
    assert line.startswith(warning["reason"])


async def test_a_full_gpu_is_unusable(pretend_gpu, start):
    pretend_gpu.change(capacity=1000)

    with pytest.raises(InvalidInput, match="cuda:0 cannot be used: CUDA out of memory"):
        await start()


async def test_doctor_shows_the_tier_and_the_benchmark_compares_weights(pretend_gpu, fleet):
    small = "benchmark.ON_A_GPU = benchmark.Workload('support.zoo:small_cnn', (6,), 2, 20, 8, 1)"
    script = f"from fedq._doctor import benchmark; {small}; benchmark._CLASSES = 3"
    program = [sys.executable, "-c", f"{script}; from fedq._cli import app; app()"]

    doctor = fleet.start("doctor", "--benchmark", "--json", "--cache-mb=1", program=program)

    await doctor.succeeds()
    found = {each["subject"]: each for each in json.loads(doctor.stdout)}
    assert found["GPU"]["found"] == "cuda:0: Pretend GPU, 64 GiB, tier lanes"
    assert found["benchmark"]["verdict"] == "ok"
    assert "times as fast\nthe weights agree" in found["benchmark"]["found"]


def test_the_benchmark_sees_weights_that_disagree(monkeypatch):
    def astray(*_):
        return benchmark.Rounds(1.0, *[cnn().state_dict()] * 2)

    monkeypatch.setattr(benchmark, "fedq_rounds", astray)
    monkeypatch.setattr(benchmark, "ON_THE_CPU", replace(benchmark.ON_THE_CPU, examples=2))

    shown = invoke("doctor", "--benchmark", "--device=cpu", "--cache-mb=1", status=1)

    assert "the weights DISAGREE: they differ by 1.0e+00" in shown
