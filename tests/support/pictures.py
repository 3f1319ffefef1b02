"""Models of small images. Workers import this file too."""

import torch
from torch import nn


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3),
        nn.Flatten(),
        nn.Linear(32, 3),
    )


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 8, 3), nn.Linear(32, 3)

    def forward(self, x):
        return self.head(self.conv(x).view(len(x), -1))


class Recasting(Viewing):
    """A graph would keep the float32 that it saw."""

    def forward(self, x):
        features = self.conv(x).flatten(1)
        return self.head(features * torch.ones(32, dtype=features.dtype).div(3))
