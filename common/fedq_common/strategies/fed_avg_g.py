"""FedSGD (McMahan et al., AISTATS 2017): clients send gradients, and the one optimizer steps."""

from fedq_common.strategies.base import Client, Server, Strategy
from fedq_common.tensors import Tensors
from fedq_protos.job import Job


class FedAvgG(Strategy):
    uploads = "gradients"

    def local_update(self, client: Client) -> Tensors:
        return client.sum_gradients()

    def server_update(self, server: Server, combined: Tensors) -> Tensors:
        return server.descend(combined)

    def objection(self, job: Job) -> str | None:
        if job.personal:
            return "its clients take no steps, so personal layers would never train"
        if job.train.keep_optimizer_state is False:
            return "its one optimizer always keeps its state; remove train.keep_optimizer_state"
        return None
