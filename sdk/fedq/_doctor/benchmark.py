"""Whole fedq rounds beside the usual federated loop, from the same weights on the same examples.

fedq's time is from commit to commit, with one worker. The usual loop's leaves out averaging and
saving. It is timed with torch's default of TF32 in convolutions, and compared without.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedq_common import code
from fedq_common.errors import RunFailed
from fedq_common.files import scratch_folder
from fedq_common.models import build_model
from fedq_common.startup import environment_for_children
from fedq_common.tensors import Tensors, load_tensors

_LR, _MOMENTUM = 0.01, 0.9
_CLASSES = 10
# The first round has no groups, the second opens the lanes, and the groups grow to suit them.
_WARM_UP_ROUNDS = 3
# Of the distance that a round covers. The two round differently, and ReLU magnifies that.
_TOLERANCE = 0.02


@dataclass(frozen=True)
class Workload:
    """Each client has made-up examples, and takes one epoch of SGD with momentum."""

    factory: str
    shape: tuple[int, ...]
    clients: int = 48
    examples: int = 600
    batch: int = 50
    timed_rounds: int = 3

    @property
    def rounds(self) -> int:
        return _WARM_UP_ROUNDS + self.timed_rounds


ON_A_GPU = Workload("fedq._doctor.workloads:cnn", (1, 28, 28))
ON_THE_CPU = replace(ON_A_GPU, clients=4, examples=100)


class Rounds(NamedTuple):
    seconds: float
    before_last: Tensors
    weights: Tensors


class Comparison(NamedTuple):
    usual: float
    fedq: float
    gap: float

    @property
    def agrees(self) -> bool:
        return self.gap < _TOLERANCE


def compare(workload: Workload, device: torch.device, *, capture: bool) -> Comparison:
    with scratch_folder("fedq-benchmark-") as folder:
        model, data = write_job(folder, workload)
        options = [f"--device={device}", f"--capture={'auto' if capture else 'off'}"]
        ours = fedq_rounds(folder, workload, options)
    # Both take the last round from the same weights, since over several any rounding grows.
    model.load_state_dict(ours.before_last)
    seconds, theirs = usual_round(model, data, workload, device)
    gap = _distance(ours.weights, theirs) / _distance(theirs, ours.before_last)
    return Comparison(seconds, ours.seconds, gap)


def _distance(one: Tensors, other: Tensors) -> float:
    return float(sum((one[name] - other[name]).double().square().sum() for name in other) ** 0.5)


def write_job(folder: Path, workload: Workload) -> tuple[nn.Module, list[TensorDataset]]:
    model = build_model(code.identify(workload.factory), {}, seed=0)
    files, data = [f"{client}.npz" for client in range(workload.clients)], []
    patterns = torch.rand(_CLASSES, *workload.shape)
    for name in files:
        y = torch.randint(_CLASSES, [workload.examples])
        x = (patterns[y] + torch.rand(len(y), *workload.shape)) / 2
        np.savez(folder / name, x=x.numpy(), y=y.numpy())
        data.append(TensorDataset(x, y))
    (folder / "job.toml").write_text(
        f"rounds = {workload.rounds}\n"
        f'model.factory = "{workload.factory}"\n'
        f"checkpoints.every = {workload.rounds - 1}\n"
        f"data.train = {json.dumps(files)}\n"
        f"train.batch_size = {workload.batch}\n"
        "train.shuffle = false\n"
        "train.keep_optimizer_state = false\n"
        f'train.optimizer = {{ name = "sgd", lr = {_LR}, momentum = {_MOMENTUM} }}\n'
    )
    return model, data


def fedq_rounds(
    folder: Path, workload: Workload, options: Sequence[str], broker: str = ""
) -> Rounds:
    with scratch_folder("fedq-benchmark-") as scratch:
        out = scratch / "out"
        command = [sys.executable, "-P", "-m", "fedq", "run", str(folder / "job.toml")]
        command += [f"--out={out}", "--log-level=warning", *options]
        environment = environment_for_children() | {"FEDQ_BROKER": broker}
        if subprocess.run(command, env=environment, stdout=subprocess.DEVNULL).returncode:
            raise RunFailed("the benchmark's run failed, for the reason above")
        history = (out / "history.jsonl").read_text().splitlines()
        seconds = [json.loads(line)["seconds"] for line in history]
        (checkpoint,) = (out / "checkpoints").iterdir()
        weights = map(load_tensors, [checkpoint, out / "model.safetensors"])
        return Rounds(statistics.median(seconds[-workload.timed_rounds :]), *weights)


def usual_round(
    model: nn.Module, data: list[TensorDataset], workload: Workload, device: torch.device
) -> tuple[float, Tensors]:
    """Its usual time, taken after one round to warm up, and the mean of its clients' weights."""

    def one_round(*, tf32: bool) -> tuple[float, Tensors]:
        torch.backends.cudnn.allow_tf32 = tf32
        seconds, total = 0.0, {name: np.zeros(each.shape) for name, each in start.items()}
        for examples in data:
            started = time.perf_counter()
            trained = _usual_client(model, start, DataLoader(examples, workload.batch), device)
            seconds += time.perf_counter() - started
            for name, each in trained.items():
                total[name] += each
        return seconds, {name: torch.tensor(each / len(data)) for name, each in total.items()}

    if device.type == "cuda":
        torch.cuda.set_device(device)
    start = {name: each.numpy().copy() for name, each in model.state_dict().items()}
    model.to(device)
    times = [one_round(tf32=True)[0] for _ in range(1 + workload.timed_rounds)]
    return statistics.median(times[1:]), one_round(tf32=False)[1]


def _usual_client(
    model: nn.Module,
    weights: dict[str, np.ndarray],
    batches: DataLoader[tuple[torch.Tensor, ...]],
    device: torch.device,
) -> dict[str, np.ndarray]:
    model.load_state_dict({name: torch.tensor(each) for name, each in weights.items()})
    optimizer = torch.optim.SGD(model.parameters(), lr=_LR, momentum=_MOMENTUM)
    for x, y in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        loss.item()
    return {name: each.cpu().numpy() for name, each in model.state_dict().items()}
