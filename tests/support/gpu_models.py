"""Models that are right on a CPU, and that a GPU's fast path could get wrong."""

import os
import signal
import threading

import torch
from torch import nn


class RebuildsATable(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.tables = {}

    def forward(self, x):
        if len(x) not in self.tables:
            self.tables.clear()
            self.tables[len(x)] = torch.arange(6, device=x.device).cos().repeat(len(x), 1)
        return super().forward(x + self.tables[len(x)])


class FillsABuffer(nn.Linear):
    def __init__(self, empty=False):
        super().__init__(6, 3)
        self.register_buffer("table", torch.empty(0) if empty else None, persistent=False)

    def forward(self, x):
        if self.table is None or not len(self.table):
            self.table = torch.arange(6, device=x.device).cos()
        return super().forward(x + self.table)


class NamesALayerTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Tanh())
        self.first_stage, self.head = self.backbone[:2], nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.first_stage(x).tanh())


class Gained(nn.Conv2d):
    def __init__(self, gain):
        super().__init__(2, 2, 1)
        self.register_buffer("gain", gain)

    def forward(self, x):
        return super().forward(x * self.gain)


def shares_a_buffer():
    gain = torch.linspace(1, 2, 6).view(1, 2, 3, 1)
    layers = Gained(gain), Gained(gain), nn.Flatten(), nn.Linear(6, 3)
    return nn.Sequential(nn.Unflatten(1, (2, 3, 1)), *layers)


class Sequences(nn.Module):
    """One query makes an outer product, for which torch would compile a kernel."""

    def __init__(self):
        super().__init__()
        self.gru, self.out = nn.GRU(2, 4, batch_first=True), nn.Linear(4, 3)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        states = self.gru(x.view(-1, 3, 2))[0]
        return self.out(self.attention(states[:, :1], states, states)[0][:, 0])


def pools_adaptively():
    """On CUDA its backward pass has no deterministic kernel."""
    layers = nn.Conv2d(1, 3, 1), nn.AdaptiveAvgPool2d((2, 3)), nn.Flatten(), nn.Linear(18, 3)
    return nn.Sequential(nn.Unflatten(1, (1, 2, 3)), *layers, nn.Softshrink(0))


class LooksUp(nn.Module):
    """Its first feature is an index."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 3)

    def forward(self, x):
        return self.table(x[:, 0].abs().long())


class FailsInACapture(nn.Linear):
    def __init__(self, how):
        super().__init__(6, 3)
        self.how = how

    def forward(self, x):
        if torch.cuda.is_current_stream_capturing():
            match self.how:
                case "waits":
                    torch.cuda.synchronize()
                case "crashes":
                    os.kill(os.getpid(), signal.SIGKILL)
                case "hangs":
                    threading.Event().wait()
        return super().forward(x)


def deep():
    return nn.Sequential(
        nn.Linear(6, 128), *(nn.Linear(128, 128) for _ in range(8)), nn.Linear(128, 3)
    )


class WeightedLoss(nn.CrossEntropyLoss):
    def __init__(self):
        super().__init__(weight=torch.tensor([1.0, 3.0, 0.5]))
