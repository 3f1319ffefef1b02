"""FedProx (Li et al., MLSys 2020): FedAvg with (mu/2)·‖w - W‖² added to the local loss."""

from pydantic import NonNegativeFloat
from torch import Tensor

from fedq_common.strategies.base import Client
from fedq_common.strategies.fed_avg_w import FedAvgW
from fedq_common.tensors import Tensors


class FedProx(FedAvgW):
    mu: NonNegativeFloat = 0.0

    def local_update(self, client: Client) -> Tensors:
        client.train(anchors=client.start)
        return client.weights

    def gradient_term(self, weight: Tensor, anchor: Tensor) -> Tensor:
        return self.mu * (weight - anchor)
