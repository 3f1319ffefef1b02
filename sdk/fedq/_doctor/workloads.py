"""The benchmark's model, alone in its file because a recipe hashes all that its file imports."""

from torch import nn


def cnn() -> nn.Module:
    """That of McMahan et al. (AISTATS 2017), with 1.7 M weights."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 10)),
    )
