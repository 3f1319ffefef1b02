"""FedAvg on changes: the model moves by the mean of what training did to it."""

from fedq_common.strategies.base import Client, Server, Strategy
from fedq_common.tensors import Tensors


class FedAvgU(Strategy):
    def local_update(self, client: Client) -> Tensors:
        client.train()
        return client.change

    def server_update(self, server: Server, combined: Tensors) -> Tensors:
        return server.moved_by(combined)
