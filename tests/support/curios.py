"""Models and losses that only the tests of whole runs name."""

import torch
from torch import nn


class Scripted(nn.Module):
    """Under `output_as_loss` and SGD at rate 1, its weight counts steps and picks its scores.

    It answers class 0 where an example's first feature is below the wanted accuracy.
    """

    def __init__(self, losses, accuracies):
        super().__init__()
        self.steps = nn.Parameter(torch.zeros(1))
        self.script = list(zip(losses, accuracies, strict=True))

    def forward(self, x):
        if self.training:
            return -self.steps.expand(len(x))
        loss, accuracy = self.script[int(self.steps) - 1]
        lead = torch.where(x[:, 0] < accuracy, 1.0, -1.0)
        return torch.stack([loss + lead, loss - lead], 1)


def all_frozen():
    return nn.Linear(6, 3).requires_grad_(False)


def born_with_nan():
    model = nn.Linear(6, 3)
    nn.init.constant_(model.bias, torch.nan)
    return model


def loss_for_each_example(output, target):
    return nn.functional.cross_entropy(output, target, reduction="none")
