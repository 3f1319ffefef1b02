"""Layers with one unusual structure, kind of value or gradient each."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from support.awkward.registry import Square, layer


@layer()
def plain():
    return Square()


@layer()
def shared():
    return nn.Sequential(inner := Square(), nn.Tanh(), inner)


@layer()
def tied():
    first, second = Square(), Square()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


@layer("graph", "code", "fed_avg_g")
def tied_by_memory():
    first, second = Square(), Square()
    second.weight = nn.Parameter(first.weight.data.t())
    return nn.Sequential(first, nn.Tanh(), second)


@layer("graph")
class Listed(Square):
    def __init__(self):
        super().__init__()
        self.handles = [self.weight]

    def forward(self, x):
        return super().forward(x) @ self.handles[0]


@layer("graph", "code")
class Viewed(Square):
    def __init__(self):
        super().__init__()
        self.first_row = self.weight.detach()[0]

    def forward(self, x):
        return super().forward(x) + self.first_row


@layer("code")
def weight_norm():
    return parametrizations.weight_norm(Square())


@layer("code")
def spectral_norm():
    return parametrizations.spectral_norm(Square(), n_power_iterations=1)


@layer()
def spectral_norm_by_hook():
    return nn.utils.spectral_norm(Square())


@layer("code")
def orthogonal():
    return parametrizations.orthogonal(Square())


@layer()
def pruned():
    return prune.l1_unstructured(Square(), "weight", 0.3)


@layer("privacy")
def batch_norm():
    return nn.BatchNorm1d(6, eps=0.1)


@layer("privacy", "graph")
def cumulative_batch_norm():
    return nn.BatchNorm1d(6, eps=0.1, momentum=None)


@layer("privacy")
class HeldBatchNorm(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(6)
        self.eval()

    def train(self, mode=True):
        return super().train(False)


@layer()
def frozen():
    return Square().requires_grad_(False)


class _Lookup(nn.Embedding):
    def forward(self, x):
        # The bounds lie between the values that made-up inputs favour.
        return x + super().forward(torch.bucketize(x[:, 2].detach(), torch.tensor([-0.31, 0.29])))


@layer("graph")
def sparse_gradient():
    return _Lookup(4, 6, sparse=True)


@layer("privacy", "graph", "fed_avg_g")
def renormed_embedding():
    return _Lookup(4, 6, max_norm=1)


@layer("graph")
class SparseConstant(Square):
    def __init__(self):
        super().__init__()
        self.register_buffer("links", torch.eye(6).roll(1, 0).to_sparse(), persistent=False)

    def forward(self, x):
        return torch.sparse.mm(self.links, super().forward(x).t()).t()


@layer("privacy")
class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(4, dtype=torch.complex64))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * self.filter, 6)


@layer()
class ComplexBuffer(Square):
    def __init__(self):
        super().__init__()
        self.register_buffer("turn", torch.polar(torch.ones(3), torch.arange(3.0)))

    def forward(self, x):
        pairs = torch.view_as_complex(super().forward(x).reshape(-1, 3, 2))
        return torch.view_as_real(pairs * self.turn).flatten(1)


@layer()
class Doubling(nn.Sequential):
    def __init__(self):
        super().__init__(Square(), Square().double())

    def forward(self, x):
        return self[1](self[0](x).double()).float()


@layer()
class OddShapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.empty = nn.Parameter(torch.zeros(0, 6))
        self.unused = nn.Parameter(torch.ones(2))
        self.strided = nn.Parameter(torch.randn(6, 6).t() / 3)
        self.register_buffer("mask", torch.arange(6) != 1)

    def forward(self, x):
        return (x @ self.strided * self.scale + self.empty.sum(0)) * self.mask


class _Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -0.5 * gradient


@layer("graph")
class Reversing(Square):
    def forward(self, x):
        return _Reversal.apply(super().forward(x))


@layer("graph")
class FadingGradient(Square):
    calls = 0

    def forward(self, x):
        self.calls += 1
        output = super().forward(x)
        return output.detach() + (output - output.detach()) / self.calls


def _halved(*args):
    return args[-1] / 2


@layer()
def forward_hook():
    (hooked := Square()).register_forward_hook(_halved)
    return hooked


@layer("graph", "code", "privacy")
def gradient_hook():
    (hooked := Square()).weight.register_hook(_halved)
    return hooked


@layer("graph")
class InPlace(Square):
    def forward(self, x):
        return super().forward(x if x.requires_grad else x.mul_(2)).relu_()


@layer()
class Checkpointed(Square):
    def forward(self, x):
        return checkpoint(functional.linear, x, self.weight, self.bias, use_reentrant=False)


@layer()
class Recurrent(nn.GRU):
    def __init__(self):
        super().__init__(2, 6, batch_first=True)

    def forward(self, x):
        return super().forward(x.reshape(-1, 3, 2))[0][:, -1]


@layer()
class Attending(nn.MultiheadAttention):
    def __init__(self):
        super().__init__(2, 1, batch_first=True)

    def forward(self, x):
        tokens = x.reshape(-1, 3, 2)
        return x + super().forward(tokens, tokens, tokens)[0].flatten(1)


@layer()
def lazy():
    return nn.LazyLinear(6)


@layer("privacy", "graph", "code")
def scripted():
    return torch.jit.script(nn.Linear(6, 6))


@layer("privacy")
class Centring(Square):
    def forward(self, x):
        return super().forward(x - 0.5 * x.mean(0))


@layer("privacy", "graph")
class Branching(nn.Sequential):
    def __init__(self):
        super().__init__(Square(), Square())

    def forward(self, x):
        return self[int(x[:, 2].sum() > 0.013)](x)
