"""The simulation benchmark's workloads. The data is random, since only time is compared."""

from typing import NamedTuple

import numpy as np
from torch import nn

ROWS, BATCH, RATE, CLASSES = 50, 10, 0.05, 10


class Workload(NamedTuple):
    population: int
    sampled: int
    example: tuple[int, ...]

    def arrays(self) -> dict[str, np.ndarray]:
        random, count = np.random.default_rng(1), self.population * ROWS
        inputs = random.random((count, *self.example), dtype=np.float32)
        return {"x": inputs, "y": random.integers(CLASSES, size=count)}


# By the name of their model's factory.
WORKLOADS = {
    "logistic": Workload(1000, 200, (784,)),
    "mlp": Workload(1000, 100, (784,)),
    "cnn": Workload(200, 20, (3, 32, 32)),
}


def logistic() -> nn.Module:
    return nn.Linear(784, CLASSES)


def mlp() -> nn.Module:
    hidden = [nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(200, CLASSES))


def cnn() -> nn.Module:
    """Shaped like the one of pfl-research's CIFAR-10 benchmark."""
    convolutions = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()]
    pooling = [nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten()]
    head = [nn.Linear(64 * 14**2, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, CLASSES)]
    return nn.Sequential(*convolutions, *pooling, *head)
