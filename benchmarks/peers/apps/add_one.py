"""The workload as a fedq strategy: FedAvg, with adding 1 in place of training."""

from trial_link import STEP

from fedq.strategies import Client, Tensors
from fedq_common.strategies.fed_avg_w import FedAvgW


class AddOne(FedAvgW):
    def local_update(self, client: Client) -> Tensors:
        return {name: weight + STEP for name, weight in client.start.items()}
