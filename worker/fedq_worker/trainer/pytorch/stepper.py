"""One training step, with everything it keeps held in tensors that never move."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedq_common.data.columns import TARGET
from fedq_common.strategies.base import Strategy
from fedq_common.tensors import Tensors
from fedq_common.training import optimizers
from fedq_common.updates.pairwise_sum import sum_dtype
from fedq_protos.tasks import Named
from fedq_worker.trainer.pytorch.feeds import pick
from fedq_worker.trainer.pytorch.replica import Replica


class StepRule(NamedTuple):
    """What follows each backward pass."""

    optimizer: Named
    strategy: Strategy
    # The parameters whose gradients gain the strategy's term.
    anchored: frozenset[str] = frozenset()
    sums_gradients: bool = False
    descends: bool = True


def why_not_fused(replica: Replica, optimizer: Named) -> str | None:
    if optimizer.args.get("dampening"):
        return "with dampening, SGD's first step differs from the others"
    if any(getattr(module, "sparse", False) is True for module in replica.model.modules()):
        return "the model has sparse gradients"
    if any(parameter.is_complex() for parameter in replica.parameters.values()):
        return "the model has complex parameters"
    return None


def _zero(tensors: Tensors) -> None:
    if tensors:
        torch._foreach_zero_([*tensors.values()])


class Stepper:
    """Runs each step eagerly. With `fused`, no step needs a value from the host."""

    # What becomes of a stepper that tries to capture its step.
    is_captured = False
    why_eager: str | None = None
    captured_bytes = 0
    capture_seconds = 0.0

    def __init__(self, replica: Replica, rule: StepRule, *, fused: bool) -> None:
        self.replica, self.rule = replica, rule
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=replica.device)
        parameters = replica.parameters
        self.gradient_sums = {
            name: torch.zeros_like(parameter, dtype=sum_dtype(parameter.dtype))
            for name, parameter in parameters.items()
            if rule.sums_gradients
        }
        self._anchors = {name: torch.zeros_like(parameters[name]) for name in rule.anchored}
        self._fused = fused
        arguments: dict[str, Any] = {}
        if fused:
            arguments = {"fused": True, "lr": torch.zeros((), device=replica.device)}
            if rule.optimizer.name != "sgd":
                arguments["capturable"] = replica.device.type == "cuda"
        self._optimizer = optimizers.make_optimizer(rule.optimizer, parameters, **arguments)
        if fused and rule.descends and rule.optimizer.args.get("momentum"):
            # Zero gives what torch's first step does, and lets a parameter sit out some steps.
            for parameter in parameters.values():
                self._optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def begin(self, lr: float, optimizer_state: Tensors, anchors: Tensors) -> None:
        """Start on a client, whose weights are already in the replica."""
        self.replica.enter_train_mode()
        self.loss_sum.zero_()
        _zero(self.gradient_sums)
        if self._anchors:
            torch._foreach_copy_([*self._anchors.values()], [anchors[k] for k in self._anchors])
        if self._fused:
            self._optimizer.param_groups[0]["lr"].fill_(lr)
        else:
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.state.clear()
        self.load_optimizer_state(optimizer_state)

    def optimizer_state(self) -> Tensors:
        return optimizers.state_of(self._optimizer, self.replica.parameters)

    def own_tensors(self) -> list[object]:
        """Nested: all that a step uses besides the model's and its batch."""
        rate = self._optimizer.param_groups[0]["lr"]
        return [self.loss_sum, self.gradient_sums, self._anchors, rate, self.optimizer_state()]

    def load_optimizer_state(self, saved: Tensors) -> None:
        if saved:
            optimizers.load_state(self._optimizer, self.replica.parameters, saved)
        else:
            _zero(self.optimizer_state())

    def step(self, examples: Tensors, rows: Tensor, *, seed: int, short: bool) -> None:
        """Train on these rows of the client's data. `short` marks an epoch's leftover batch."""
        self._seed(seed)
        self._train_on(pick(examples, rows))

    def _seed(self, seed: int) -> None:
        self.replica.seed(seed)

    def _train_on(self, batch: Tensors) -> None:
        self._optimizer.zero_grad()
        loss = self.replica.loss(batch)
        loss.backward()
        self._use_gradients()
        self.loss_sum.add_(loss.detach().reshape(()), alpha=len(batch[TARGET]))

    @torch.no_grad()
    def _use_gradients(self) -> None:
        for name, total in self.gradient_sums.items():
            if (gradient := self.replica.parameters[name].grad) is not None:
                total.add_(gradient)
        for name, anchor in self._anchors.items():
            weight = self.replica.parameters[name]
            if weight.grad is not None:  # As in torch, a step leaves an unused parameter alone.
                weight.grad = self.rule.strategy.gradient_term(weight, anchor) + weight.grad
        if self.rule.descends:
            optimizers.densify_gradients(self._optimizer)
            self._optimizer.step()
