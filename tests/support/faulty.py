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


def last_class_weighted(output, y):
    weight = torch.ones(output.shape[1])
    weight[-1] = 2
    return functional.cross_entropy(output, y.long(), weight=weight)


def weighted_by_record(output, y):
    weight = torch.arange(1.0, 1 + output.shape[1])
    return functional.cross_entropy(output, y.long(), weight=weight, reduction="none").mean()


def smoothed(output, y):
    weight = torch.tensor([1.0, 100.0, 1.0])
    return functional.cross_entropy(output, y.long(), weight=weight, label_smoothing=0.1)


def pulling_apart(output, y):
    """For embeddings. It is NaN on a batch of one class."""
    return -torch.cdist(output, output)[y[:, None] != y].mean()


def many_classes():
    return Base(11)


def per_position():
    return nn.Sequential(Base(6), nn.Unflatten(1, (3, 2)))


class Routed(Base):
    """Where a record's dropout mask lies among the draws depends on the other records."""

    def forward(self, x):
        output = torch.zeros(len(x), 3)
        for chosen in (x[:, 0] < 0, x[:, 0] >= 0):
            output[chosen] = super().forward(functional.dropout(x[chosen], 0.5, self.training))
        return output


class Balancing(Base):
    def forward(self, x):
        output = super().forward(x)
        return output, output.softmax(1).mean(0).square().sum()


def with_penalty(output, y):
    return functional.cross_entropy(output[0], y.long()) + 10 * output[1]


class WarmingUp(Base):
    def __init__(self, in_tensor):
        super().__init__()
        self.step = torch.tensor(0) if in_tensor else 0

    def forward(self, x):
        self.step += self.training
        return super().forward(x) * (2 if self.step > 1000 else 1)


class SoftmaxInEval(Base):
    def forward(self, x):
        output = super().forward(x)
        return output.log_softmax(1) if self.training else output.softmax(1)


class HoldsItselfInEval(nn.Sequential):
    def __init__(self):
        super().__init__(*held_by_eval())

    def forward(self, x):
        self[0].eval()
        return super().forward(x)
