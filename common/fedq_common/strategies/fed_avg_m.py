"""FedAvgM (Hsu, Qi and Brown, 2019): momentum on the server.

With `nesterov`, and AdamW on the clients, this is DiLoCo (Douillard et al., 2023).
"""

from typing import Self

from pydantic import PositiveFloat, model_validator

from fedq_common.strategies.base import Server
from fedq_common.strategies.fed_avg_u import FedAvgU
from fedq_common.tensors import Tensors
from fedq_protos.settings import BelowOne


class FedAvgM(FedAvgU):
    server_lr: PositiveFloat = 1.0
    momentum: BelowOne = 0.7
    nesterov: bool = False

    def server_update(self, server: Server, combined: Tensors) -> Tensors:
        step = {}
        for name, change in combined.items():
            velocity = server.state[name] = self.momentum * server.state.get(name, 0) + change
            direction = change + self.momentum * velocity if self.nesterov else velocity
            step[name] = self.server_lr * direction
        return server.moved_by(step)

    @model_validator(mode="after")
    def _nesterov_needs_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("`nesterov` needs a momentum above 0")
        return self
