"""FedAvg (McMahan et al., AISTATS 2017): the new model is the mean of the trained ones."""

from fedq_common.strategies.base import Client, Server, Strategy
from fedq_common.tensors import Tensors


class FedAvgW(Strategy):
    uploads = "weights"

    def local_update(self, client: Client) -> Tensors:
        client.train()
        return client.weights

    def server_update(self, server: Server, combined: Tensors) -> Tensors:
        return combined
