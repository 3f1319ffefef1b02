"""A model that trains only as far as a test lets it, in containers that have the gate mounted."""

import socket
import time
from pathlib import Path

from torch import nn

GATE = Path("/gate")


class Gated(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 3))

    def forward(self, x):
        if self.training and GATE.exists():
            wait_for_a_ticket()
        return super().forward(x)


def wait_for_a_ticket():
    sign = GATE / "waiting" / socket.gethostname()
    while not any(map(take, (GATE / "tickets").iterdir())):
        sign.touch()
        time.sleep(0.05)
    sign.unlink(missing_ok=True)


def take(ticket):
    try:
        ticket.unlink()
    except FileNotFoundError:
        return False
    return True
