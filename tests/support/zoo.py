"""Models and losses that test jobs name. Workers import this file too."""

import os
import signal
import time
import traceback
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import nn


def mlp(width=8, inputs=6, classes=3):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, classes))


def noisy(width=8):
    """Has all that makes a result depend on more than the weights: dropout and statistics."""
    return nn.Sequential(
        nn.Linear(6, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.3), nn.Linear(width, 3)
    )


def log_probabilities():
    return mlp().append(nn.LogSoftmax(1))


def classes_last():
    return nn.Embedding(20, 20)


class Unpooling(nn.Linear):
    """Uses an operator that has no deterministic kernel."""

    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        pooled = nn.functional.max_pool1d(x[:, None], 2, return_indices=True)
        return super().forward(nn.functional.max_unpool1d(*pooled, 2)[:, 0])


def with_a_spare_part():
    model = mlp()
    model.spare = nn.Parameter(torch.ones(2))
    model.register_buffer("unsaved", torch.randn(3), persistent=False)
    model.register_forward_hook(lambda module, _, output: output + module.unsaved)
    return model


def normed():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def small_cnn():
    return nn.Sequential(
        nn.Unflatten(1, (1, 2, 3)),
        nn.Conv2d(1, 64, 3, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(384, 640),
        nn.ReLU(),
        nn.Linear(640, 3),
    )


def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.LazyLinear(3))


def tokens():
    return nn.Sequential(nn.Embedding(20, 4), nn.Flatten(), nn.Linear(24, 3))


def half_precision():
    return mlp().bfloat16()


def not_a_model():
    return 42


def broken_factory():
    raise RuntimeError("the factory is broken")


def tied_and_frozen():
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)
    second.weight = first.weight
    return nn.Sequential(nn.Linear(6, 6).requires_grad_(False), first, second, nn.Linear(6, 3))


def smoothed_loss(output, target):
    return nn.functional.cross_entropy(output, target, label_smoothing=0.2)


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))


class Counting(nn.Linear):
    """Remembers its calls outside the state dict, where no task carries them."""

    def __init__(self):
        super().__init__(6, 3)
        self.calls = 0
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.seen += 1
        return super().forward(x) * (1 + 0.01 * self.calls) + self.seen.item() * x[:, :3]


class Scalar(nn.Module):
    """One weight, which it gives as its answer to everything."""

    def __init__(self, start=0.0, dtype="float32"):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([start], dtype=getattr(torch, dtype)))

    def forward(self, x):
        return self.weight.expand(len(x))


class Ballast(nn.Module):
    """As large as asked, and quick: each step moves every weight by a known amount."""

    def __init__(self, megabytes, pieces=1):
        super().__init__()
        size = int(megabytes * 1e6) // 4 // pieces
        self.pieces = nn.ParameterList(ballast_piece(size, index) for index in range(pieces))

    def forward(self, x):
        return (sum(piece.sum() for piece in self.pieces) * x[:, 0].mean()).expand(len(x))


def ballast_piece(size, index):
    return (torch.arange(size, dtype=torch.int32) % 8191 + index).float()


class Pulled(nn.Module):
    """Weights at zero whose gradient, under `output_as_loss`, is minus the batch's mean example."""

    def __init__(self, shapes=((1,),)):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(tuple(shape)) for shape in shapes)

    def forward(self, x):
        return -(x * torch.cat([weight.flatten() for weight in self.weights])).sum(1)


def tanh_conv():
    layers = {"conv": nn.Conv2d(3, 4, 3), "tanh": nn.Tanh(), "flat": nn.Flatten()}
    return nn.Sequential(OrderedDict(**layers, fc=nn.Linear(16, 3)))


def output_as_loss(output, target):
    return output.mean()


def in_rehearsal():
    """For a model that must get past the rehearsal, to show what becomes of its fault later."""
    return any(
        ".rehearsal." in frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(None)
    )


class Puppet(nn.Module):
    """Obeys files in `stage`. The first feature of every example is its client's number.

    Each training step appends a line to `stage/steps`, then does what `stage/<client>` says, or
    what `stage/<client>.once` says to the first step that sees it.
    """

    def __init__(self, stage):
        super().__init__()
        self.stage = Path(stage)
        self.net = noisy()

    def forward(self, x):
        if self.training and not in_rehearsal():
            x = self.obey(int(x[0, 0]), x)
        return self.net(x)

    def obey(self, client, x):
        with (self.stage / "steps").open("a") as steps:
            steps.write(f"{client} {os.getppid()} {' '.join(f'{v:g}' for v in x[:, 1].tolist())}\n")
        script = self.stage / str(client)
        order = script.read_text() if script.exists() else self.take(script.with_suffix(".once"))
        match order.split():
            case ["raise"]:
                raise ValueError(f"client {client} has a bad day")
            case ["out-of-memory"]:
                raise torch.OutOfMemoryError("CUDA out of memory")
            case ["nan"]:
                return x * torch.nan
            case ["kill-trainer"]:
                os.kill(os.getpid(), signal.SIGKILL)
            case ["kill-worker"]:
                os.kill(os.getppid(), signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)
            case ["wait"]:
                while not (self.stage / "go").exists():
                    time.sleep(0.02)
            case ["spin", seconds]:
                until = time.monotonic() + float(seconds)
                while time.monotonic() < until:
                    pass
            case ["sleep", seconds]:
                time.sleep(float(seconds))
        return x

    def take(self, script):
        taken = script.with_suffix(f".{os.getpid()}")
        try:
            return script.rename(taken).read_text()
        except FileNotFoundError:
            return ""


def weighted_loss(output, target, weights):
    return (nn.functional.cross_entropy(output, target, reduction="none") * weights).mean()


class _Jittered(torch.utils.data.Dataset):
    def __init__(self, rows, jitter):
        self.x = torch.tensor(np.random.default_rng(0).normal(size=(rows, 6)), dtype=torch.float32)
        self.jitter = jitter

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + self.jitter * torch.randn(6), int(self.x[row, 3:].argmax())


def jittered_data(sizes=(40,), jitter=0.1):
    return {"train": [_Jittered(rows, jitter) for rows in sizes], "test": _Jittered(10, 0)}
