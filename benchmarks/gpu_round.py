"""Whole fedq rounds against the usual federated loop, on one device and in one run.

    python benchmarks/gpu_round.py
    python benchmarks/gpu_round.py --device cpu --clients 2 --examples 4 --batch 2 --rounds 1 \\
        --memory-clients 8      # only shows that it works

The method is that of `fedq doctor --benchmark`, for more models and also through RabbitMQ. That
is FEDQ_BROKER, which should have no other workers, or else a local node.
"""

import argparse
import asyncio
import math
import os
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil
import torch
from torch import nn

from fedq._doctor import benchmark
from fedq._doctor.benchmark import Workload
from fedq._doctor.workloads import cnn
from fedq._run import local_cluster
from fedq._run.command import run_job
from fedq._run.job_file import load_job
from fedq_common.logs import configure_logs
from fedq_protos.reports import Outcome
from fedq_protos.tasks import Task
from fedq_worker.trainer.executor import Executor
from fedq_worker.trainer.pytorch.device_choice import choose_device
from fedq_worker.trainer.pytorch.devices import describe
from fedq_worker.trainer_protocol import Tier
from fedq_worker.worker import Worker

TARGETS = {"embedded": 12, "RabbitMQ": 8}
# Clients whose examples the cache holds in the memory run, so that it is soon full.
CACHED_CLIENTS = 64


def mlp() -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10))
    )


def resnet18() -> nn.Module:
    from torchvision import models

    return models.resnet18(num_classes=10)


WORKLOADS = {
    "mlp": Workload("gpu_round:mlp", (784,)),
    "cnn": benchmark.ON_A_GPU,
    "resnet18": Workload("gpu_round:resnet18", (3, 32, 32)),
}


def sized(name: str, options: argparse.Namespace) -> Workload:
    sizes = {key: getattr(options, key) for key in ("clients", "examples", "batch")}
    return replace(WORKLOADS[name], **sizes, timed_rounds=options.rounds)


def fedq_round(
    folder: Path, workload: Workload, transport: str, settings: list[str], device: str
) -> float:
    broker = (os.environ.get("FEDQ_BROKER") or "local") if transport == "RabbitMQ" else ""
    options = [f"--device={device}", *(f"--set={each}" for each in settings)]
    return benchmark.fedq_rounds(
        folder, workload, options + ["--workers=1"] * bool(broker), broker
    ).seconds


def speed_rows(name: str, options: argparse.Namespace) -> list[str]:
    workload = sized(name, options)
    variants = {"fp32": [], "bf16": ["train.precision=bf16"]}
    if len(workload.shape) == 3:
        variants["bf16, channels-last"] = [*variants.pop("bf16"), "train.channels_last=true"]
    with tempfile.TemporaryDirectory() as place:
        model, data = benchmark.write_job(folder := Path(place), workload)
        usual, _ = benchmark.usual_round(model, data, workload, options.device)
        rows = []
        for variant, settings in variants.items():
            cells = [name, variant, f"{usual:.3f} s"]
            for transport, target in TARGETS.items():
                seconds = fedq_round(folder, workload, transport, settings, str(options.device))
                verdict = "met" if usual / seconds >= target else "missed"
                cells.append(f"{seconds:.3f} s, {usual / seconds:.1f}x, {verdict}")
            rows.append(f"| {' | '.join(cells)} |")
    return rows


def memory_rows(options: argparse.Namespace) -> list[str]:
    """One round of the CNN, with the trainer in this process. On the CPU, its resident memory."""
    held: list[tuple[int, int, int]] = []
    perform, device = Executor.perform, options.device

    def measuring(executor: Executor, task: Task, tier: Tier) -> Outcome:
        outcome = perform(executor, task, tier)
        if task.run == "self-check":
            return outcome
        done = len(task.clients) + (held[-1][0] if held else 0)
        if device.type == "cuda":
            held.append((done, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
        else:
            held.append((done, *[psutil.Process().memory_info().rss] * 2))
        return outcome

    shard_bytes = options.examples * (4 * math.prod(WORKLOADS["cnn"].shape) + 8)
    cache = 4 * sum(each.nbytes for each in cnn().parameters()) + CACHED_CLIENTS * shard_bytes
    group = min(32, 2 ** max(0, options.memory_clients.bit_length() - 3))
    with (
        tempfile.TemporaryDirectory() as place,
        mock.patch.object(Executor, "perform", measuring),
        mock.patch.object(
            local_cluster,
            "Worker",
            lambda to, its: Worker(to, replace(its, cache_bytes=cache, in_process=True)),
        ),
        redirect_stdout(sys.stderr),
    ):
        workload = replace(sized("cnn", options), clients=options.memory_clients)
        benchmark.write_job(folder := Path(place), workload)
        job = load_job(folder / "job.toml", ["rounds=1", f"round.clients_per_task={group}"])
        settings = local_cluster.ClusterSettings(None, None, str(device), "warning")
        asyncio.run(run_job(job, folder / "job.toml", folder / "out", settings))
    shown = sorted({held[(len(held) - 1) * tenths // 10] for tenths in (1, 2, 5, 10)})
    return [f"| {done} | {used / 1e6:.0f} MB | {kept / 1e6:.0f} MB |" for done, used, kept in shown]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=choose_device, default="cuda")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--clients", type=int, default=48)
    parser.add_argument("--examples", type=int, default=600, help="for each client")
    parser.add_argument("--batch", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=3, help="timed, of which the median counts")
    parser.add_argument("--memory-clients", type=int, default=1000, help="0 for no memory table")
    options = parser.parse_args()
    os.chdir(Path(__file__).parent)  # Where `fedq run` finds the models above.
    torch.set_num_threads(1)
    configure_logs("warning")

    device = describe(options.device)
    lines = [
        f"{device}, torch {torch.__version__}, {options.clients} clients x {options.examples}\n",
        "| Model | fedq computes in | Usual loop | "
        + " | ".join(f"fedq {name}, target {target}x" for name, target in TARGETS.items())
        + " |\n|---|---|---|---|---|",
        *(row for name in options.workloads for row in speed_rows(name, options)),
    ]
    print("\n".join(lines), flush=True)
    # Last, since its trainer makes this process deterministic, which would slow the usual loop.
    if options.memory_clients:
        header = "\n| Clients trained | Allocated | Reserved |\n|---|---|---|"
        print(header, *memory_rows(options), sep="\n")


if __name__ == "__main__":
    main()
