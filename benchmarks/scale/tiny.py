"""The models of the scale benchmark, which cost next to nothing to train."""

import sys
import time

import structlog
from torch import nn

FEATURES, CLASSES = 8, 2

# Start-up is timed from here: by now the coordinator has imported torch and has read no data.
if sys.argv[1:2] == ["run"]:
    structlog.get_logger().info("model imported")


def linear() -> nn.Module:
    return nn.Linear(FEATURES, CLASSES)


class Sleeper(nn.Linear):
    """Stands for work on another machine: a step takes time, but none of this machine's CPU."""

    def __init__(self, seconds: float) -> None:
        super().__init__(FEATURES, CLASSES)
        self.seconds = seconds

    def forward(self, x):
        if self.training:
            time.sleep(self.seconds)
        return super().forward(x)
