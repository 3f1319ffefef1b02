"""The main job, as a user starts it, on the real data."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from support.marks import needs_fashion_mnist

JOB = Path(__file__).parents[2] / "examples" / "fashion_mnist" / "job.toml"


@pytest.mark.slow
@needs_fashion_mnist
@pytest.mark.parametrize(
    ("options", "accuracy"),
    [
        (["--workers=1", "--set=rounds=2", "--set=train={steps=60, optimizer.lr=0.05}"], 0.5),
        ([], 0.82),
    ],
    ids=["shortened", "whole"],
)
async def test_fashion_mnist_takes_the_lanes_and_ends_as_on_the_cpu(
    tmp_path, any_gpu, fleet, options, accuracy
):
    gpu, cpu = tmp_path / "gpu", tmp_path / "cpu"
    on_gpu = fleet.start(
        "run", JOB, "--broker=local", f"--out={gpu}", "--log-level=debug", *options
    )
    on_cpu = fleet.start("run", JOB, "--device=cpu", f"--out={cpu}", *options)

    await on_gpu.succeeds(550)
    await on_cpu.succeeds()

    assert {each["tier"] for each in on_gpu.events("ready")} == {"lanes"}
    assert on_gpu.events("lane opened")
    assert [each for each in on_gpu.events() if each["level"] == "warning"] == []
    ends = [json.loads((out / "history.jsonl").read_text().splitlines()[-1]) for out in (gpu, cpu)]
    assert accuracy < ends[0]["test_accuracy"] == pytest.approx(ends[1]["test_accuracy"], abs=0.003)
    ours, theirs = (load_file(out / "model.safetensors") for out in (gpu, cpu))
    for name, value in theirs.items():
        assert (ours[name] - value).norm() < 0.01 * value.norm()
