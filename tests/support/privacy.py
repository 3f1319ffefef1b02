"""Opacus as an oracle, and models that try to carry one record to another."""

import warnings

import torch
from opacus.accountants import RDPAccountant
from torch import nn

# RDP keeps the tests quick. The noise is too little to matter, or else plainly there.
QUIET = {"noise_multiplier": 1e-6, "delta": 1e-5, "accountant": "rdp"}
NOISY = {"noise_multiplier": 2.0, "delta": 1e-5, "accountant": "rdp"}


def rdp_epsilon(*history, delta=1e-5):
    """Of (noise, rate, steps) releases, composed."""
    accountant = RDPAccountant()
    accountant.history = list(history)
    with warnings.catch_warnings(action="ignore"):
        return accountant.get_epsilon(delta)


class Hoarder(nn.Linear):
    """Writes each record to a buffer, a weight and an attribute, all of which it then uses."""

    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("seen", torch.zeros(6))
        self.frozen = nn.Parameter(torch.zeros(6), requires_grad=False)
        self.last = 0

    def forward(self, x):
        output = super().forward(x + self.seen + self.frozen + self.last) + self.bias.clone()
        self.seen.data.add_(x.detach().sum(0))
        self.frozen.detach().add_(x.detach().sum(0))
        self.bias.data.add_(x.detach()[0, :3])
        self.last = x.detach().sum()
        return output


class Summing(nn.Linear):
    """Adds up its inputs in a buffer, in either mode."""

    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("seen", torch.zeros(6))

    def forward(self, x):
        self.seen.add_(x.sum(0))
        return super().forward(x)


class Telltale(nn.Linear):
    """Raises on a record whose first feature is above 100, and quotes it."""

    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        if x[:, 0].max() > 100:
            raise ValueError(f"found {x[:, 0].max():.0f}")
        return super().forward(x)
