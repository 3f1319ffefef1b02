"""Coordinate-wise median and trimmed mean (Yin et al., ICML 2018).

Clients count equally, since one that lies about its update can lie about its size.
"""

from functools import reduce
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedq_common.strategies.base import Updates
from fedq_common.strategies.fed_avg_u import FedAvgU
from fedq_protos.job import Job


class Median(FedAvgU):
    def trimmed(self, clients: int) -> int:
        """How many values to drop from each end."""
        return (clients - 1) // 2

    def combine(self, updates: Updates) -> Tensor:
        values = updates.stack()
        if values.is_complex():
            return torch.view_as_complex(self._trimmed_mean(torch.view_as_real(values)))
        return self._trimmed_mean(values)

    def _trimmed_mean(self, values: Tensor) -> Tensor:
        ordered = values.sort(0).values
        cut = self.trimmed(len(ordered))
        # Row by row, since the order of torch's own sum depends on the size of the slice.
        kept = ordered[cut : len(ordered) - cut].unbind()
        return reduce(torch.add, kept) / len(kept)

    def objection(self, job: Job) -> str | None:
        if min(job.clients_per_round, job.round.min_clients or 3) < 3:
            return "with fewer than 3 clients in a round it cannot outvote any"
        if job.compression and job.compression.top_k:
            return "with top_k most clients send 0 for a weight, and would outvote the rest"
        return None


class TrimmedMean(Median):
    trim: Annotated[float, Field(gt=0, lt=0.5)] = 0.2

    def trimmed(self, clients: int) -> int:
        share = int(round(self.trim * clients, 9))
        return min(max(1, share), super().trimmed(clients))
