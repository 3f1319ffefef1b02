"""Models and losses for 6 features and 3 classes, each with one mistake that users make."""

import itertools

import torch
from torch import nn
from torch.nn import functional

_CALLS = []


class Base(nn.Linear):
    def __init__(self, outputs=3):
        super().__init__(6, outputs)


class Undetached(Base):
    hidden = 0

    def forward(self, x):
        output = super().forward(x).tanh() + self.hidden
        self.hidden = output.mean(0)
        return output


class Detached(Base):
    def forward(self, x):
        return super().forward(x).detach()


class TrainsOtherwise(Base):
    def forward(self, x):
        return super().forward(x[:, :5] if self.training else x)


class Paired(Base):
    def forward(self, x):
        return super().forward(x.view(-1, 2, 6).flatten(0, 1) if self.training else x)


class NeedsEight(Base):
    def forward(self, x):
        return super().forward(x.view(8, 6) if self.training else x)


class Standardising(Base):
    def forward(self, x):
        return super().forward(x / (1 + x.std(0)) if self.training else x)


class Squeezing(Base):
    def forward(self, x):
        return super().forward(x if self.training else x.squeeze()).softmax(1).log()


class CountsInAClass(Base):
    calls = 0

    def forward(self, x):
        CountsInAClass.calls += self.training
        return super().forward(x) * (1 + CountsInAClass.calls % 7)


class CountsInAGlobal(Base):
    def forward(self, x):
        _CALLS.extend([1] * self.training)
        return super().forward(x) * (1 + len(_CALLS) % 7)


class CountsInAnIterator(Base):
    def __init__(self):
        super().__init__()
        self.scales = (1 + step % 7 for step in itertools.count())

    def forward(self, x):
        return super().forward(x) * (next(self.scales) if self.training else 1)


class SetsItselfUp(Base):
    is_set = False

    def forward(self, x):
        if self.training and not self.is_set:
            self.bias.data.copy_(-x.detach().mean(0)[:3])
            self.is_set = True
        return super().forward(x)


class Remembering(Base):
    hidden = 0

    def forward(self, x):
        output = super().forward(x) + self.hidden
        self.hidden = output.detach().mean(0)
        return output


class Centring(Base):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Stepped(Base):
    def training_step(self, batch, index):
        return self(batch[0]).sum()


class Unregistered(Base):
    def __init__(self):
        super().__init__()
        self.extras = [nn.Linear(3, 3)]

    def forward(self, x):
        return self.extras[0](super().forward(x))


def held_by_eval():
    return nn.Sequential(nn.BatchNorm1d(6).eval(), Base())


def ending_in(last, outputs=3):
    return nn.Sequential(Base(outputs), nn.Softmax(1) if last == "softmax" else nn.Sigmoid())


class TimeFirst(Base):
    def forward(self, x):
        return super().forward(x[None].expand(4, -1, -1)).mean(2)


def shared_layer():
    return nn.Sequential(inner := nn.Linear(6, 6), nn.Tanh(), inner, Base())


def broadcasting(output, y):
    return (output - y).square().mean()


def sum_of_outputs(output, y):
    return (output.sum(1) - y).square().mean()


def per_class(output, y):
    return functional.cross_entropy(output, y.long(), weight=torch.tensor([1.0, 2.0, 4.0]))


class ComplexPulled(nn.Module):
    """The input is minus the gradient of its one weight, as a real and an imaginary part."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1, dtype=torch.complex64))

    def forward(self, x):
        return -x @ torch.view_as_real(self.weight)[0]
