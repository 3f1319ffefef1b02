"""One training step, with everything it keeps held in tensors that never move."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedq_common.data.columns import rows_in
from fedq_common.strategies.base import Strategy
from fedq_common.tensors import Tensors
from fedq_common.training import optimizers
from fedq_common.training.context import set_rate
from fedq_common.training.figures import Means
from fedq_common.training.own_steps import OwnObjective
from fedq_common.updates.pairwise_sum import sum_dtype
from fedq_protos.tasks import Assignment, Named, StepOptions
from fedq_worker.trainer.pytorch.feeds import pick
from fedq_worker.trainer.pytorch.replica import Replica

_FUSED = ("sgd", "adam", "adamw")


class StepRule(NamedTuple):
    """What follows each backward pass."""

    optimizer: Named
    strategy: Strategy
    # The parameters whose gradients gain the strategy's term.
    anchored: frozenset[str] = frozenset()
    sums_gradients: bool = False
    descends: bool = True
    options: StepOptions = StepOptions()


class Pacing(NamedTuple):
    """How a client's round goes, besides its learning rate."""

    group_lrs: Sequence[float] = ()
    # What the rates are multiplied by, given the optimizer steps so far in this round.
    factor: Callable[[int], float] | None = None
    assignment: Assignment | None = None


_STEADY = Pacing()


def why_not_fused(replica: Replica, optimizer: Named) -> str | None:
    groups: Any = optimizer.args.get("groups", [])
    if optimizer.name not in _FUSED:
        return f"torch has no fused {optimizer.name}"
    if any(each.get("dampening") for each in (optimizer.args, *groups)):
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
        self.replica, self.rule, self._fused = replica, rule, fused
        self._may_read = replica.device.type == "cpu" and not fused
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=replica.device)
        self.numbers = Means(replica.device)
        self.gradient_sums = self._zeros() if rule.sums_gradients else {}
        self._anchors = {name: torch.zeros_like(replica.parameters[name]) for name in rule.anchored}
        # Since the last optimizer step: the gradients' sums, which had any, and how many batches.
        self._accumulated = self._zeros() if rule.options.accumulate > 1 else {}
        self._have_gradients: set[str] = set()
        self._batches_waiting = self._optimizer_steps = 0
        self._optimizer = self._new_optimizer()
        self._begins_with_state = bool(self._optimizer.state)

    def _zeros(self) -> Tensors:
        parameters = self.replica.parameters.items()
        return {k: torch.zeros_like(each, dtype=sum_dtype(each.dtype)) for k, each in parameters}

    def _new_optimizer(self) -> torch.optim.Optimizer:
        named, parameters, device = (
            self.rule.optimizer,
            self.replica.parameters,
            self.replica.device,
        )
        if not self._fused:
            return optimizers.make_optimizer(named, parameters)
        more: dict[str, Any] = {} if named.name == "sgd" else {"capturable": device.type == "cuda"}
        rate = torch.zeros((), device=device)
        optimizer = optimizers.make_optimizer(named, parameters, fused=True, lr=rate, **more)
        for group in optimizer.param_groups:
            group["lr"] = rate.clone()
            # Zero gives what torch's first step does, and lets a parameter sit out some steps.
            for parameter in (
                group["params"] if self.rule.descends and group.get("momentum") else ()
            ):
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def begin(
        self, lr: float, optimizer_state: Tensors, anchors: Tensors, pacing: Pacing = _STEADY
    ) -> None:
        """Start on a client, whose weights are already in the replica."""
        self.replica.enter_train_mode()
        self.loss_sum.zero_()
        self.numbers.clear()
        _zero(self.gradient_sums)
        self._forget_accumulated()
        if self._anchors:
            torch._foreach_copy_([*self._anchors.values()], [anchors[k] for k in self._anchors])
        self._rates, self._pacing, self._optimizer_steps = [lr, *pacing.group_lrs], pacing, 0
        self._reset_optimizer()
        if optimizer_state:
            self.load_optimizer_state(optimizer_state)
        self.replica.objective.begin_pass(self.replica.model)

    def _reset_optimizer(self) -> None:
        if self._fused:
            _zero(self.optimizer_state())
        elif self._begins_with_state:
            self._optimizer = self._new_optimizer()
        else:
            self._optimizer.state.clear()
        self._set_rates(1)

    def _set_rates(self, factor: float) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            if self._fused:
                group["lr"].fill_(rate * factor)
            else:
                group["lr"] = rate * factor
        if isinstance(objective := self.replica.objective, OwnObjective):
            set_rate(objective.context, self._rates[0] * factor)

    def finish(self) -> Tensors:
        """Step on any batches that are left over. Returns figures for the round as a whole."""
        if self._batches_waiting:
            self._step_on_accumulated()
        return self.replica.objective.end_pass(self.replica.model)

    def optimizer_state(self) -> Tensors:
        return optimizers.state_of(self._optimizer, self.replica.parameters)

    def own_tensors(self) -> list[object]:
        """Nested: all that a step uses besides the model's and its batch."""
        rates = [group["lr"] for group in self._optimizer.param_groups]
        sums = [self.loss_sum, self.numbers.sums, self.gradient_sums, self._accumulated]
        return [sums, self._anchors, rates, self.optimizer_state()]

    def load_optimizer_state(self, saved: Tensors) -> None:
        if saved:
            optimizers.load_state(self._optimizer, self.replica.parameters, saved)
        else:
            _zero(self.optimizer_state())

    def step(self, examples: Tensors, rows: Tensor, *, seed: int, short: bool) -> None:
        """Train on these rows of the client's data. `short` marks an epoch's leftover batch."""
        self._before_batch()
        self._run(examples, rows, seed=seed, short=short)
        self._after_batch()

    def _before_batch(self) -> None:
        if self._pacing.factor and not self._batches_waiting:
            self._set_rates(self._pacing.factor(self._optimizer_steps))

    def _run(self, examples: Tensors, rows: Tensor, *, seed: int, short: bool) -> None:
        self._seed(seed)
        self._train_on(pick(examples, rows))

    def _after_batch(self) -> None:
        if not self._accumulated:
            self._optimizer_steps += 1
            return
        self._batches_waiting += 1
        if self._batches_waiting == self.rule.options.accumulate:
            self._step_on_accumulated()

    def _seed(self, seed: int) -> None:
        self.replica.seed(seed)

    def _train_on(self, batch: Tensors) -> None:
        """All of a step that a graph may hold."""
        self._zero_gradients()
        loss, numbers = self.replica.loss_and_numbers(batch, may_read=self._may_read)
        loss.backward()
        self._take_gradients()
        self.loss_sum.add_(loss.detach().reshape(()), alpha=(rows := rows_in(batch)))
        self.numbers.add(numbers, rows)

    def _zero_gradients(self) -> None:
        for parameter in self.replica.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def _take_gradients(self) -> None:
        if not self._accumulated:
            self._use_gradients()
        for name, total in self._accumulated.items():
            if (gradient := self.replica.parameters[name].grad) is not None:
                total.add_(gradient)
                self._have_gradients.add(name)

    @torch.no_grad()
    def _step_on_accumulated(self) -> None:
        for name, parameter in self.replica.parameters.items():
            mean = self._accumulated[name] / self._batches_waiting
            parameter.grad = mean.to(parameter.dtype) if name in self._have_gradients else None
        self._use_gradients(self._batches_waiting)
        self._optimizer_steps += 1
        self._forget_accumulated()

    def _forget_accumulated(self) -> None:
        _zero(self._accumulated)
        self._have_gradients, self._batches_waiting = set(), 0

    def _use_gradients(self, batches: int = 1) -> None:
        parameters = self.replica.parameters
        if most := self.rule.options.clip_grad_norm:
            for parameter in parameters.values():  # Torch takes no norm of a sparse one.
                parameter.grad = None if parameter.grad is None else parameter.grad.to_dense()
            torch.nn.utils.clip_grad_norm_(parameters.values(), most)
        for name, total in self.gradient_sums.items():
            if (gradient := parameters[name].grad) is not None:
                total.add_(gradient, alpha=batches)
        for name, anchor in self._anchors.items():
            weight = parameters[name]
            if weight.grad is not None:  # As in torch, a step leaves an unused parameter alone.
                weight.grad = self.rule.strategy.gradient_term(weight, anchor) + weight.grad
        if self.rule.descends:
            optimizers.densify_gradients(self._optimizer)
            self._descend()

    def _descend(self) -> None:
        self._optimizer.step()
