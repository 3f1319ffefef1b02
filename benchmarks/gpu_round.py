"""Whole fedq rounds against the usual federated loop, on one device and in one run.

    python benchmarks/gpu_round.py
    python benchmarks/gpu_round.py --device cpu --clients 2 --examples 4 --batch 2 --rounds 1 \\
        --memory-clients 8      # only shows that it works

Each client has random examples and takes one epoch of SGD with momentum. fedq's time is from
commit to commit, with one worker. The usual loop's is in float32, and leaves out averaging and
saving. RabbitMQ is FEDQ_BROKER, which should have no other workers, or else a private node.
"""

import argparse
import asyncio
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedq._run import crew
from fedq._run.command import run_job
from fedq._run.job_file import load_job
from fedq_common.logs import configure_logs
from fedq_protos.reports import Outcome
from fedq_protos.tasks import Task
from fedq_worker.trainer.executor import Executor
from fedq_worker.worker import Worker

LR, MOMENTUM = 0.01, 0.9
# The first round has no groups, the second opens the lanes, and the groups grow to suit them.
WARM_UP_ROUNDS = 3
TARGETS = {"embedded": 12, "RabbitMQ": 8}
# Clients whose examples the cache holds in the memory run, so that it is soon full.
CACHED_CLIENTS = 64


def mlp() -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10))
    )


def cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 10)),
    )


def resnet18() -> nn.Module:
    from torchvision import models

    return models.resnet18(num_classes=10)


WORKLOADS = {"mlp": (mlp, (784,)), "cnn": (cnn, (1, 28, 28)), "resnet18": (resnet18, (3, 32, 32))}


def write_job(folder: Path, name: str, clients: int, options: argparse.Namespace) -> TensorDataset:
    x = torch.rand(clients * options.examples, *WORKLOADS[name][1])
    y = torch.randint(10, [len(x)])
    np.savez(folder / "train.npz", x=x.numpy(), y=y.numpy())
    (folder / "job.toml").write_text(
        f"rounds = {WARM_UP_ROUNDS + options.rounds}\n"
        f'model = {{ factory = "{Path(__file__).stem}:{name}", form = "recipe" }}\n'
        f'data = {{ train = "train.npz", clients = {clients} }}\n'
        f"train.batch_size = {options.batch}\n"
        f'train.optimizer = {{ name = "sgd", lr = {LR}, momentum = {MOMENTUM} }}\n'
    )
    return TensorDataset(x, y)


def usual_round(model: nn.Module, data: TensorDataset, options: argparse.Namespace) -> float:
    device = options.device
    shares = zip(*(column.split(options.examples) for column in data.tensors), strict=True)
    weights = {name: value.cpu().numpy().copy() for name, value in model.state_dict().items()}
    started = time.perf_counter()
    for share in shares:
        model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
        optimizer = torch.optim.SGD(model.parameters(), lr=LR, momentum=MOMENTUM)
        for x, y in DataLoader(TensorDataset(*share), options.batch, shuffle=True):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            loss.item()
        for value in model.state_dict().values():
            value.cpu().numpy()
    return time.perf_counter() - started


def fedq_round(folder: Path, transport: str, settings: list[str], device: str) -> float:
    broker = (os.environ.get("FEDQ_BROKER") or "local") if transport == "RabbitMQ" else ""
    with tempfile.TemporaryDirectory(dir=folder) as out:
        command = [sys.executable, "-m", "fedq", "run", f"{folder}/job.toml", f"--out={out}"]
        command += [f"--device={device}", "--log-level=warning", *(f"--set={s}" for s in settings)]
        command += ["--workers=1"] if broker else []
        environment = os.environ | {"FEDQ_BROKER": broker}
        subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True, stdout=2)
        history = Path(out, "history.jsonl").read_text().splitlines()
    return statistics.median(json.loads(line)["seconds"] for line in history[WARM_UP_ROUNDS:])


def speed_rows(name: str, options: argparse.Namespace) -> list[str]:
    build, shape = WORKLOADS[name]
    variants = {"fp32": [], "bf16": ["train.precision=bf16"]}
    if len(shape) == 3:
        variants["bf16, channels-last"] = [*variants.pop("bf16"), "train.channels_last=true"]
    with tempfile.TemporaryDirectory() as place:
        data = write_job(folder := Path(place), name, options.clients, options)
        model = build().to(options.device)
        times = [usual_round(model, data, options) for _ in range(1 + options.rounds)]
        usual, rows = statistics.median(times[1:]), []
        for variant, settings in variants.items():
            cells = [name, variant, f"{usual:.3f} s"]
            for transport, target in TARGETS.items():
                seconds = fedq_round(folder, transport, settings, options.device)
                verdict = "met" if usual / seconds >= target else "missed"
                cells.append(f"{seconds:.3f} s, {usual / seconds:.1f}x, {verdict}")
            rows.append(f"| {' | '.join(cells)} |")
    return rows


def memory_rows(options: argparse.Namespace) -> list[str]:
    """One round of the CNN, with the trainer in this process. On the CPU, its resident memory."""
    held: list[tuple[int, int, int]] = []
    perform, device = Executor.perform, torch.device(options.device)

    def measuring(executor: Executor, task: Task) -> Outcome:
        outcome = perform(executor, task)
        done = len(task.clients) + (held[-1][0] if held else 0)
        if device.type == "cuda":
            held.append((done, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
        else:
            held.append((done, *[psutil.Process().memory_info().rss] * 2))
        return outcome

    shard_bytes = options.examples * (4 * math.prod(WORKLOADS["cnn"][1]) + 8)
    cache = 4 * sum(each.nbytes for each in cnn().parameters()) + CACHED_CLIENTS * shard_bytes
    group = min(32, 2 ** max(0, options.memory_clients.bit_length() - 3))
    with (
        tempfile.TemporaryDirectory() as place,
        mock.patch.object(Executor, "perform", measuring),
        mock.patch.object(
            crew, "Worker", lambda to, its: Worker(to, replace(its, cache_bytes=cache))
        ),
        redirect_stdout(sys.stderr),
    ):
        write_job(folder := Path(place), "cnn", options.memory_clients, options)
        job = load_job(folder / "job.toml", ["rounds=1", f"round.clients_per_task={group}"])
        settings = crew.CrewSettings(None, None, options.device, "warning")
        asyncio.run(run_job(job, folder / "job.toml", folder / "out", settings))
    shown = sorted({held[(len(held) - 1) * tenths // 10] for tenths in (1, 2, 5, 10)})
    return [f"| {done} | {used / 1e6:.0f} MB | {kept / 1e6:.0f} MB |" for done, used, kept in shown]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--clients", type=int, default=48)
    parser.add_argument("--examples", type=int, default=600, help="for each client")
    parser.add_argument("--batch", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=3, help="timed, of which the median counts")
    parser.add_argument("--memory-clients", type=int, default=1000, help="0 for no memory table")
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU; --device cpu only shows that the benchmark works")
    torch.set_num_threads(1)
    configure_logs("warning")

    device = "cpu" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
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
