"""One client's round on a replica: what a strategy's local half is handed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedq_common.batches import Batch, batches
from fedq_common.seeds import derive_seed
from fedq_common.tensors import Tensors, prefixed, under
from fedq_protos.tasks import Assignment, Train
from fedq_worker.trainer.stepper import Stepper


@dataclass
class LocalClient:
    work: Train
    assignment: Assignment
    seed: int
    examples: tuple[Tensor, Tensor]
    kept: Tensors
    stepper: Stepper
    pulse: Callable[[], None]

    @property
    def weights(self) -> Tensors:
        return {name: value.detach() for name, value in self.stepper.replica.parameters.items()}

    def train(self) -> None:
        self.stepper.begin(self.work.lr, under("optimizer", self.kept))
        for batch, rows in self._batches():
            seed = derive_seed(self.seed, "dropout", self.assignment.client, batch.step)
            short = len(rows) < self.assignment.batch_size
            self.stepper.step(*self.examples, rows, seed=seed, short=short)
            self.pulse()

    def state_to_keep(self) -> Tensors:
        if self.work.keep_optimizer_state:
            return prefixed("optimizer", self.stepper.optimizer_state())
        return {}

    def _batches(self) -> Iterator[tuple[Batch, Tensor]]:
        epoch = None
        for batch in batches(self.assignment):
            if batch.epoch != epoch:
                epoch, order = batch.epoch, self._order(batch.epoch)
            yield batch, order[batch.rows]

    def _order(self, epoch: int) -> Tensor:
        rows, device = self.assignment.shard.rows, self.stepper.replica.device
        if not self.work.shuffle:
            return torch.arange(rows, device=device)
        seed = derive_seed(self.seed, "shuffle", self.assignment.client, epoch)
        # Drawn on the host, so that the order is the same on every kind of device.
        order = torch.randperm(rows, generator=torch.Generator().manual_seed(seed))
        return order.to(device, non_blocking=True)
