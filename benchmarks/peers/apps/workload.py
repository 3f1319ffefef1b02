"""The models that every system moves. No client trains: each adds 1 to every weight."""

import torch
import torchvision  # For the tiny model too, whose run is the measure of a server's idle memory.
from torch import nn


def build(name: str) -> nn.Module:
    torch.manual_seed(0)
    if name == "tiny":
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    return torchvision.models.get_model(name)
