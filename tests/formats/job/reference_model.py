"""Draws at every point where a seed decides the bits: first weights, transforms and dropout."""

import torch
from torch import nn


def build():
    layers = nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(5, 3))


class Jittered(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.x = (torch.arange(4.0 * rows) * 1.7).sin().view(rows, 4)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + 0.1 * torch.randn(4), int(self.x[row, :3].argmax())


def data():
    return {"train": Jittered(50), "test": Jittered(12)}
