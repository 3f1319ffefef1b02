"""The workload as a fedq strategy: FedAvg, with adding 1 in place of training."""

from fedq.strategies import Client, Server, Strategy, Tensors


class AddOne(Strategy):
    uploads = "weights"

    def local_update(self, client: Client) -> Tensors:
        return {name: weight + 1 for name, weight in client.start.items()}

    def server_update(self, server: Server, combined: Tensors) -> Tensors:
        return combined
