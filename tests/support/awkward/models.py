"""A stack of awkward layers, and the outputs, labels and losses that can follow it."""

from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from support.awkward.registry import LAYERS

Pair = namedtuple("Pair", ["logits", "features"])


@dataclass
class Record:
    logits: torch.Tensor


def with_penalty(output, y):
    return functional.cross_entropy(output["logits"], y) + 0.1 * output["features"].square().mean()


def of_record(output, y):
    return functional.cross_entropy(output.logits, y)


def focal(output, y):
    each = functional.cross_entropy(output, y, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


def cox(output, y):
    at_risk = y[None] >= y[:, None]
    risk = output[:, 0]
    return (risk.expand(len(y), -1).masked_fill(~at_risk, -1e9).logsumexp(1) - risk).mean()


def poisson(output, y):
    return (output.exp().sum(1) - y * output.exp().sum(1).log()).mean()


class Balanced(nn.CrossEntropyLoss):
    def __init__(self):
        super().__init__(weight=torch.tensor([1.0, 2.0, 4.0]))


class SelfScaling(nn.Module):
    last = 1.0

    def forward(self, output, y):
        loss = functional.cross_entropy(output, y)
        scale, self.last = self.last, 0.5 + loss.item()
        return loss / scale


def _classes(x):
    return x[:, 3:].argmax(1)


def _first(logits, features):
    return logits


class Task(NamedTuple):
    loss: str
    # Makes the same loss in plain PyTorch.
    plain_loss: Callable
    output: Callable = _first
    labels: Callable = _classes
    has_accuracy: bool = True
    refusals: tuple[str, ...] = ()


def _own(loss, **more):
    return Task(
        f"{__name__}:{loss.__name__}", loss if isinstance(loss, type) else lambda: loss, **more
    )


def _entry(key):
    return lambda: lambda output, y: functional.cross_entropy(output[key], y)


def _flat(loss):
    return lambda: lambda output, y: loss(output.reshape(-1), y)


TASKS = {
    "logits": Task("cross_entropy", nn.CrossEntropyLoss),
    "soft": Task(
        "cross_entropy",
        nn.CrossEntropyLoss,
        labels=lambda x: np.float32(0.1 + 0.7 * np.eye(3)[_classes(x)]),
    ),
    "nll": Task("nll", nn.NLLLoss, lambda z, h: z.log_softmax(1)),
    "dict": Task("cross_entropy", _entry("logits"), lambda z, h: {"hidden": h, "logits": z}),
    "tuple": Task("cross_entropy", _entry(0), lambda z, h: (z, None, [h])),
    "named": Task("cross_entropy", _entry(0), Pair),
    "squeezed": Task(
        "bce",
        _flat(nn.BCEWithLogitsLoss()),
        lambda z, h: z[:, :1].squeeze(),
        lambda x: np.float32(x[:, 3] > 0),
    ),
    "column": Task("l2", _flat(nn.MSELoss()), lambda z, h: z[:, :1], lambda x: x[:, 3], False),
    "penalty": _own(with_penalty, output=lambda z, h: {"logits": z, "features": h}),
    "record": _own(
        of_record, output=lambda z, h: Record(z), has_accuracy=False, refusals=("graph",)
    ),
    "focal": _own(focal),
    "counts": _own(poisson, has_accuracy=False),
    "survival": _own(
        cox, labels=lambda x: np.exp(x[:, 3]), has_accuracy=False, refusals=("privacy",)
    ),
    "balanced": _own(Balanced, refusals=("privacy",)),
    "self-scaling": _own(SelfScaling, refusals=("privacy",)),
}


class Stack(nn.Module):
    def __init__(self, layers, task):
        super().__init__()
        self.layers = nn.ModuleList(LAYERS[name][0]() for name in layers)
        self.head, self.task = nn.Linear(6, 3), task

    def forward(self, x):
        for each in self.layers:
            x = each(x).tanh()
        return TASKS[self.task].output(self.head(x), x)
