"""One training step, with everything it keeps held in tensors that never move."""

from typing import Any

import torch
from torch import Tensor

from fedq_common.models import seed_globals
from fedq_common.tensors import Tensors
from fedq_protos.tasks import Named
from fedq_worker.trainer.devices import seed_device
from fedq_worker.trainer.replica import Replica

_OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def why_not_fused(replica: Replica, optimizer: Named) -> str | None:
    if optimizer.args.get("dampening"):
        return "with dampening, SGD's first step differs from the others"
    if any(getattr(module, "sparse", False) is True for module in replica.model.modules()):
        return "the model has sparse gradients"
    if any(parameter.is_complex() for parameter in replica.parameters.values()):
        return "the model has complex parameters"
    return None


class Stepper:
    """Runs each step eagerly. With `fused`, no step needs a value from the host."""

    def __init__(self, replica: Replica, optimizer: Named, *, fused: bool) -> None:
        self.replica = replica
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=replica.device)
        self._fused = fused
        arguments: dict[str, Any] = dict(optimizer.args)
        if fused:
            arguments |= {"fused": True, "lr": torch.zeros((), device=replica.device)}
            if optimizer.name != "sgd":
                arguments["capturable"] = replica.device.type == "cuda"
        self._optimizer = _OPTIMIZERS[optimizer.name](replica.parameters.values(), **arguments)
        if fused and arguments.get("momentum"):
            # Zero gives what torch's first step does, and lets a parameter sit out some steps.
            for parameter in replica.parameters.values():
                self._optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def begin(self, lr: float, optimizer_state: Tensors) -> None:
        """Start on a client, whose weights are already in the replica."""
        self.replica.model.train()
        self.loss_sum.zero_()
        if self._fused:
            self._optimizer.param_groups[0]["lr"].fill_(lr)
        else:
            self._optimizer.param_groups[0]["lr"] = lr
        self.load_optimizer_state(optimizer_state)

    def optimizer_state(self) -> Tensors:
        return {
            f"{name}/{key}": value
            for name, parameter in self.replica.parameters.items()
            for key, value in self._optimizer.state.get(parameter, {}).items()
        }

    def load_optimizer_state(self, saved: Tensors) -> None:
        if not self._fused:
            self._optimizer.state.clear()
        live = self.optimizer_state()
        for entry in live.keys() - saved:
            live[entry].zero_()
        for entry, value in saved.items():
            if entry in live:
                live[entry].copy_(value)
            else:
                name, _, key = entry.rpartition("/")
                self._optimizer.state[self.replica.parameters[name]][key] = value.clone()

    def step(self, x: Tensor, y: Tensor, rows: Tensor, *, seed: int, short: bool) -> None:
        """Train on these rows of the client's data. `short` marks an epoch's leftover batch."""
        self._seed(seed)
        self._train_on(x.index_select(0, rows), y.index_select(0, rows))

    def _seed(self, seed: int) -> None:
        seed_globals(seed)
        seed_device(self.replica.device, seed)

    def _train_on(self, x: Tensor, y: Tensor) -> None:
        self._optimizer.zero_grad()
        loss = self.replica.loss(x, y)
        loss.backward()
        self._optimizer.step()
        self.loss_sum.add_(loss.detach().reshape(()), alpha=len(x))
