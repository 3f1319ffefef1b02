"""A whole embedded fedq round against the usual federated loop, on one device and in one run.

    python benchmarks/gpu_round.py [--device cuda] [--clients 48]

The workload is a CNN of 1.7 M weights, 600 random examples a client, batch 50, SGD with momentum.
fedq's time is from commit to commit. The usual loop's leaves out averaging and saving.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXAMPLES, BATCH, LR, MOMENTUM = 600, 50, 0.01, 0.9
WARM_UP_ROUNDS, TIMED_ROUNDS = 2, 3


def cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 10)),
    )


def usual_round(model: nn.Module, clients: list[TensorDataset], device: str) -> float:
    weights = {name: value.cpu().numpy().copy() for name, value in model.state_dict().items()}
    started = time.perf_counter()
    for examples in clients:
        model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
        optimizer = torch.optim.SGD(model.parameters(), lr=LR, momentum=MOMENTUM)
        for x, y in DataLoader(examples, BATCH, shuffle=True):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            loss.item()
        for value in model.state_dict().values():
            value.cpu().numpy()
    return time.perf_counter() - started


def fedq_rounds(x: torch.Tensor, y: torch.Tensor, clients: int, device: str) -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        np.savez(Path(name, "train.npz"), x=x.numpy(), y=y.numpy())
        Path(name, "job.toml").write_text(
            f"rounds = {WARM_UP_ROUNDS + TIMED_ROUNDS}\n"
            f'model.factory = "{Path(__file__).stem}:cnn"\n'
            f'data = {{ train = "train.npz", clients = {clients} }}\n'
            f"train.batch_size = {BATCH}\n"
            f'train.optimizer = {{ name = "sgd", lr = {LR}, momentum = {MOMENTUM} }}\n'
        )
        command = [sys.executable, "-m", "fedq", "run", f"{name}/job.toml", f"--out={name}/out"]
        options = [f"--device={device}", "--broker=", "--log-level=warning"]
        subprocess.run([*command, *options], cwd=Path(__file__).parent, check=True, stdout=2)
        history = Path(name, "out", "history.jsonl").read_text().splitlines()
    return [json.loads(line)["seconds"] for line in history]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--clients", type=int, default=48)
    options = parser.parse_args()
    torch.set_num_threads(1)
    x = torch.rand(options.clients * EXAMPLES, 1, 28, 28)
    y = torch.randint(10, [len(x)])

    ours = statistics.median(fedq_rounds(x, y, options.clients, options.device)[WARM_UP_ROUNDS:])
    clients = [
        TensorDataset(*pair) for pair in zip(x.split(EXAMPLES), y.split(EXAMPLES), strict=True)
    ]
    model = cnn().to(options.device)
    times = [usual_round(model, clients, options.device) for _ in range(1 + TIMED_ROUNDS)]
    usual = statistics.median(times[1:])

    device = "cpu" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    print(f"{device}, torch {torch.__version__}, {options.clients} clients")
    print(f"usual loop {usual:.3f} s, fedq {ours:.3f} s: {usual / ours:.1f} times as fast")


if __name__ == "__main__":
    main()
