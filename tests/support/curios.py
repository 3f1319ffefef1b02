"""Models and losses that only the tests of whole runs name."""

import torch
from torch import nn


class Scripted(nn.Module):
    """Under `scripted_loss` and SGD at rate 1, its weight counts steps and picks its scores.

    It answers class 0 where an example's first feature is below the wanted accuracy.
    """

    def __init__(self, losses, accuracies):
        super().__init__()
        self.steps = nn.Parameter(torch.zeros(1))
        self.script = list(zip(losses, accuracies, strict=True))

    def forward(self, x):
        if self.training:
            return -self.steps.expand(len(x), 3)
        loss, accuracy = self.script[int(self.steps) - 1]
        lead = torch.where(x[:, 0] < accuracy, 0.125, -0.125)
        return torch.stack([loss + lead, loss - lead, loss + 0 * lead], 1)


def scripted_loss(output, target):
    """The hinge makes it a classifier's loss, and is zero for leads as small as `Scripted` has."""
    shortfall = output.max(1).values - output.gather(1, target[:, None])[:, 0]
    return output.mean() + (shortfall - 0.5).relu().mean()


def all_frozen():
    return nn.Linear(6, 3).requires_grad_(False)


def born_with_nan():
    model = nn.Linear(6, 3)
    nn.init.constant_(model.bias, torch.nan)
    return model


def loss_for_each_example(output, target):
    return nn.functional.cross_entropy(output, target, reduction="none")
