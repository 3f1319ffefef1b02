"""The seconds and the peak memory that the rehearsal adds to planning a job.

    python benchmarks/rehearsal.py

Each job is planned in new processes, with the rehearsal and with one that does nothing. Each
figure is the median of three.
"""

import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
from torch import nn

import fedq_coordinator.engine  # noqa: F401 (a run has imported it, and with it much of torch)
from fedq._planning.planner import planner_of
from fedq._planning.rehearsal.rehearsal import Findings, Rehearsal
from fedq_protos.job import Job


def cnn() -> nn.Module:
    blocks = [(nn.Conv2d(a, b, 5), nn.ReLU(), nn.MaxPool2d(2)) for a, b in [(3, 6), (6, 16)]]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(400, 10))


def wide() -> nn.Module:
    hidden = (nn.Linear(3072, 3072) for _ in range(20))
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(3072, 10))


PRIVACY = {"noise_multiplier": 1, "max_grad_norm": 1}
JOBS: dict[str, dict[str, Any]] = {
    "A small CNN": {"model": {"factory": "rehearsal:cnn"}},
    "The same with DP-SGD": {"model": {"factory": "rehearsal:cnn"}, "privacy": PRIVACY},
    "ResNet-18": {"model": {"factory": "torchvision.models:resnet18"}},
    "20 wide linear layers": {"model": {"factory": "rehearsal:wide"}},
}


def plan(tables: dict[str, Any], data: Path, rehearses: bool) -> tuple[float, float, float]:
    """Seconds, the process's peak memory in MB, and the MB of the weights."""
    train = {"batch_size": 32, "optimizer": {"name": "adam", "lr": 0.001}}
    job = Job.model_validate(
        {"rounds": 1, "data": {"train": str(data), "clients": 2}, "train": train} | tables
    )
    skipping = patch.object(Rehearsal, "run", return_value=Findings())
    with planner_of(job) as planner, nullcontext() if rehearses else skipping:
        started = time.perf_counter()
        prepared = planner.plan({}, is_final=True)
        seconds = time.perf_counter() - started
    weights = sum(each.nbytes for each in prepared.rehearsal.original.parameters())
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3, weights / 1e6


def main() -> None:
    print("| Model | Weights | Added time | Added peak memory |\n|---|--:|--:|--:|")
    with (
        TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        data = Path(folder, "data.npz")
        np.savez(data, x=np.float32(np.random.rand(100, 3, 32, 32)), y=np.arange(100) % 10)

        def median(tables: dict[str, Any], *, rehearses: bool) -> list[float]:
            runs = [pool.submit(plan, tables, data, rehearses).result() for _ in range(3)]
            return [statistics.median(each) for each in zip(*runs, strict=True)]

        for name, tables in JOBS.items():
            full, bare = median(tables, rehearses=True), median(tables, rehearses=False)
            seconds, memory = full[0] - bare[0], full[1] - bare[1]
            print(f"| {name} | {full[2]:.2f} MB | {seconds:.2f} s | {memory:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
