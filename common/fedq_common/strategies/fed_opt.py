"""Adaptive server optimizers (Reddi et al., ICLR 2021, Algorithm 2).

They differ only in the second moment. Both moments start at zero, with no bias correction.
"""

from abc import abstractmethod

import torch
from pydantic import PositiveFloat
from torch import Tensor

from fedq_common.strategies.base import Server
from fedq_common.strategies.fed_avg_u import FedAvgU
from fedq_common.tensors import Tensors
from fedq_protos.settings import BelowOne


class _FedOpt(FedAvgU):
    server_lr: PositiveFloat = 0.01
    beta1: BelowOne = 0.9
    tau: PositiveFloat = 0.001

    def server_update(self, server: Server, combined: Tensors) -> Tensors:
        step = {}
        for name, change in combined.items():
            m, v = (server.state.get(f"{key}/{name}", torch.zeros_like(change)) for key in "mv")
            m = server.state[f"m/{name}"] = self.beta1 * m + (1 - self.beta1) * change
            v = server.state[f"v/{name}"] = self.second_moment(v, change.abs().square())
            step[name] = self.server_lr * m / (v.sqrt() + self.tau)
        return server.moved_by(step)

    @abstractmethod
    def second_moment(self, v: Tensor, square: Tensor) -> Tensor: ...


class FedAdagrad(_FedOpt):
    server_lr: PositiveFloat = 0.02
    beta1: BelowOne = 0.0

    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        return v + square


class FedAdam(_FedOpt):
    beta2: BelowOne = 0.99

    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        return self.beta2 * v + (1 - self.beta2) * square


class FedYogi(_FedOpt):
    beta2: BelowOne = 0.99

    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        return v - (1 - self.beta2) * square * (v - square).sgn()
