"""Layers whose forward pass changes something."""

import torch
from torch import nn

from support.awkward.registry import ALWAYS, Square, layer


@layer("graph")
class Teacher(Square):
    def __init__(self):
        super().__init__()
        self.average = nn.Parameter(torch.zeros(6, 6), requires_grad=False)

    def forward(self, x):
        if self.training:
            self.average.data.lerp_(self.weight.data, 0.3)
        return super().forward(x) + x @ self.average.clone()


@layer("privacy", "graph")
class Remembering(Square):
    hidden = None

    def forward(self, x):
        output = super().forward(x) + (0 if self.hidden is None else self.hidden)
        self.hidden = output.detach().mean(0)
        return output


@layer("privacy", "graph")
class Queueing(Square):
    def __init__(self):
        super().__init__()
        self.memory = {"rows": [torch.zeros(6)]}

    def forward(self, x):
        output = super().forward(x) + torch.stack(self.memory["rows"]).mean(0)
        self.memory["rows"].append(x[-1].detach().clone())
        return output


@layer("privacy", "graph")
class Accumulating(Square):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(6), persistent=False)

    def forward(self, x):
        output = super().forward(x) + self.total
        self.total += x.detach().mean(0)
        return output


@layer("graph")
class Annealing(Square):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 + 1 / self.calls)


@layer()
class Stepping(Square):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.steps += 1
        return super().forward(x) * (1 + 1 / (self.steps + 1))


@layer("privacy", "graph")
class Reassigning(Square):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(6))

    def forward(self, x):
        output = super().forward(x - self.centre)
        if self.training:
            self.centre = 0.5 * self.centre + 0.5 * x.detach().mean(0)
        return output


@layer()
class Caching(Square):
    mask = None

    def forward(self, x):
        if self.mask is None:
            self.mask = torch.ones(6, 6).tril()
        return super().forward(x) @ self.mask


@layer("privacy", "graph", "fed_avg_g")
class SetByFirstBatch(Square):
    def __init__(self):
        super().__init__()
        self.register_buffer("is_set", torch.tensor(0))

    def forward(self, x):
        if self.training and not self.is_set:
            self.bias.data.copy_(-x.detach().mean(0))
            self.is_set.fill_(1)
        return super().forward(x)


@layer("graph", "fed_avg_g")
class Clamping(Square):
    def forward(self, x):
        self.weight.data.clamp_(-0.3, 0.3)
        return super().forward(x)


@layer(ALWAYS, "privacy")
class Growing(Square):
    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(1, 6))

    def forward(self, x):
        if self.training:
            self.bank = torch.cat([self.bank, x.detach()])
        return super().forward(x) + self.bank.mean(0)


@layer("graph")
class Freezing(Square):
    calls = 0

    def forward(self, x):
        self.calls += 1
        self.weight.requires_grad_(self.calls < 2)
        return super().forward(x)
