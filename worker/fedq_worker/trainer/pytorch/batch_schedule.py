"""Which rows a client trains on in each step, and the seeds of that step's random choices."""

from functools import cache

import numpy as np
import torch

from fedq_common.data.batches import batches
from fedq_common.data.partitions import Rows
from fedq_common.data.shard_data import BatchPlan
from fedq_common.seeds import derive_seed
from fedq_protos.tasks import Assignment


class BatchSchedule:
    def __init__(self, assignment: Assignment, seed: int, *, shuffle: bool) -> None:
        self._assignment, self._seed, self._shuffle = assignment, seed, shuffle

    def plan(self, *, seeded: bool) -> BatchPlan:
        order = cache(self._order)
        return [
            (self.seed("transforms", batch.step) if seeded else 0, order(batch.epoch)[batch.rows])
            for batch in batches(self._assignment)
        ]

    def _order(self, epoch: int) -> Rows:
        rows = self._assignment.shard.rows
        if not self._shuffle:
            return np.arange(rows)
        # Drawn on the host, so that the order is the same on every kind of device.
        generator = torch.Generator().manual_seed(self.seed("shuffle", epoch))
        return torch.randperm(rows, generator=generator).numpy()

    def seed(self, purpose: str, count: int) -> int:
        return derive_seed(self._seed, purpose, self._assignment.client, count)
