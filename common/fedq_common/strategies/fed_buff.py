"""FedBuff (Nguyen et al., AISTATS 2022): step whenever a few results are in, however old."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from fedq_common.strategies.base import Server
from fedq_common.strategies.fed_avg_u import FedAvgU
from fedq_common.tensors import Tensors
from fedq_protos.job import Job


class FedBuff(FedAvgU):
    buffer_size: PositiveInt | None = None
    server_lr: PositiveFloat = 1.0
    staleness_exponent: NonNegativeFloat = 0.5

    def results_per_round(self, job: Job) -> int:
        return self.buffer_size or min(10, -(-job.clients_per_round // 2))

    def discount(self, staleness: int) -> float:
        return float((1 + staleness) ** -self.staleness_exponent)

    def server_update(self, server: Server, combined: Tensors) -> Tensors:
        return server.moved_by({name: self.server_lr * mean for name, mean in combined.items()})

    def objection(self, job: Job) -> str | None:
        size = self.results_per_round(job)
        if size > job.clients_per_round:
            return f"only {job.clients_per_round} clients train at once, for a buffer of {size}"
        if (job.round.min_clients or 0) > size:
            return f"round.min_clients is more than its buffer of {size} holds"
        return None
