"""The training step as a CUDA graph: one launch in place of hundreds.

A graph repeats the kernels it saw, on the addresses it saw, and skips all Python. So it is used
only while the model holds what it held at the capture, and only after it has matched eager steps.
"""

import random
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

import numpy as np
import structlog
import torch
from torch import Tensor, UntypedStorage

from fedq_common.data.columns import rows_in
from fedq_common.errors import one_line
from fedq_common.models import keeping_globals
from fedq_common.snapshots import Snapshot
from fedq_common.tensors import Tensors, prefixed
from fedq_common.training.context import NotRepeatable, asked_of, on_trial
from fedq_common.training.lightning import LightningStep
from fedq_common.training.own_steps import OwnObjective
from fedq_worker.trainer.pytorch import graph_recording
from fedq_worker.trainer.pytorch.devices import CPU, free_bytes, held_bytes, seed_device
from fedq_worker.trainer.pytorch.feeds import pick
from fedq_worker.trainer.pytorch.graph_inputs import inputs_of, storages_in
from fedq_worker.trainer.pytorch.lightning_stepper import LightningStepper
from fedq_worker.trainer.pytorch.replica import Replica
from fedq_worker.trainer.pytorch.sgd_stepper import SgdStepper
from fedq_worker.trainer.pytorch.stepper import Stepper, StepRule, why_not_fused

log = structlog.get_logger()

_CHECKED_STEPS = 4
# Each graph keeps its own activations, so clients with many batch sizes must not add up.
_MAX_GRAPHS = 4


def stepper_for(replica: Replica, rule: StepRule, *, may_capture: bool) -> Stepper:
    if isinstance(replica.objective, LightningStep):
        return LightningStepper(replica, rule, replica.objective)
    if replica.device.type != "cuda":
        return (SgdStepper if rule.optimizer.name == "sgd" else Stepper)(replica, rule, fused=False)
    reason = why_not_fused(replica, rule.optimizer)
    if may_capture and not reason:
        return CapturingStepper(replica, rule)
    if may_capture and reason:
        _say_why_eager(reason)
    return Stepper(replica, rule, fused=not reason)  # Fused, it gives the bits of a graph.


def _say_why_eager(reason: str) -> None:
    log.warning("training eagerly, which is slower: the step cannot be captured", reason=reason)


class _Uncapturable(Exception):
    pass


class _Assumptions(NamedTuple):
    """What a graph relies on. Holding this keeps every address in it valid."""

    model: Snapshot
    # All that it reads, and all whose value outlasts the step.
    memory: set[UntypedStorage]

    def require(self) -> None:
        for name, before, after in self.model.changes():
            # A tensor that is only put somewhere, as attention maps are for plotting, is harmless.
            is_on_gpu = isinstance(after, Tensor) and after.is_cuda
            if not is_on_gpu or not self.memory.isdisjoint(storages_in(before)):
                raise _Uncapturable(f"a step replaces the model's attribute {name}")
        for name in self.model.written():
            raise _Uncapturable(f"a step changes the model's attribute {name} on the host")


class _Graph(NamedTuple):
    batch: Tensors
    replay: graph_recording.Step
    assumptions: _Assumptions
    # The model's other uses before this last matched eager steps.
    checked_after: frozenset[str]
    # The parameters whose gradients it accumulates.
    accumulates: frozenset[str]


class CapturingStepper(Stepper):
    """Replays full batches from a graph. An epoch's short last batch is one eager step.

    Whatever goes wrong with a graph, this and all later steps are eager, with the same result.
    """

    def __init__(self, replica: Replica, rule: StepRule) -> None:
        super().__init__(replica, rule, fused=True)
        self._graphs: dict[Hashable, _Graph] = {}
        self._last_replayed: _Graph | None = None
        self.replayed_steps = 0

    def _reset_optimizer(self) -> None:
        super()._reset_optimizer()
        self._last_replayed = None

    def _run(self, examples: Tensors, rows: Tensor, *, seed: int, short: bool) -> None:
        graph = None if short or self.why_eager else self._graph_for(examples, rows)
        self._last_replayed = graph
        if graph:
            self._replay(graph, examples, rows, seed)
            self.replayed_steps += 1
        else:
            super()._run(examples, rows, seed=seed, short=short)
            self.replica.other_uses.add("an eager step")

    def _replay(self, graph: _Graph, examples: Tensors, rows: Tensor, seed: int) -> None:
        # A replay reads the generator's seed afresh, so dropout draws what an eager step would.
        seed_device(self.replica.device, seed)
        for name, column in examples.items():
            torch.index_select(column, 0, rows, out=graph.batch[name])
        graph.replay()
        self._have_gradients |= graph.accumulates

    def _graph_for(self, examples: Tensors, rows: Tensor) -> _Graph | None:
        shapes = (rows.shape, *[(k, v.dtype, v.shape[1:]) for k, v in examples.items()])
        graph = self._graphs.get(shapes)
        if graph is None and len(self._graphs) == _MAX_GRAPHS:
            return None
        try:
            if graph and graph is not self._last_replayed:  # Since then, Python has run.
                graph.assumptions.require()
            if graph is None or graph.checked_after != self.replica.other_uses:
                with self._measuring():
                    self._graphs[shapes] = self._checked(graph, examples, rows)
        except _Uncapturable as why:
            self.why_eager = str(why)
            torch.cuda.synchronize(self.replica.device)  # A replay may still use their memory.
            self._graphs.clear()
            _say_why_eager(self.why_eager)
        self.is_captured = bool(self._graphs)
        return self._graphs.get(shapes)

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        before, started = held_bytes(self.replica.device), time.perf_counter()
        yield
        self.captured_bytes += max(0, held_bytes(self.replica.device) - before)
        self.capture_seconds += time.perf_counter() - started

    def _checked(self, graph: _Graph | None, examples: Tensors, rows: Tensor) -> _Graph:
        """This graph or a new one, once it has matched eager steps. It leaves no trace.

        The copies that this needs are on the host, since a GPU that can train may have no more.
        """
        if free_bytes(CPU) < 3 * self.replica.nbytes:
            raise _Uncapturable("the host has too little free memory to check a graph")
        start = Snapshot(
            self.replica.holders | {"sum": self._sums()},
            without_values=self.replica.frozen.values(),
            values_on="cpu",
        )
        optimizer_start = _on_host(self.optimizer_state())

        have_gradients = set(self._have_gradients)

        def rewind() -> None:
            self.numbers.clear()  # Those that the trials have added are not in the snapshot.
            start.restore()
            self._have_gradients = set(have_gradients)
            self.load_optimizer_state(optimizer_start)

        # Only a lane's first client comes here, and its strategy may draw after the steps.
        with keeping_globals(), self._on_trial():
            try:
                trials = [(rows + shift) % rows_in(examples) for shift in range(_CHECKED_STEPS)]
                assumptions = self._assumptions()
                eager = self._eager_result(examples, trials, assumptions)
                with _any_error_as_uncapturable():
                    graph = graph or self._record(pick(examples, rows), assumptions)
                    rewind()
                    self._require_same_result(graph, examples, trials, eager)
            except _Uncapturable:
                rewind()
                raise
        rewind()
        return graph._replace(checked_after=frozenset(self.replica.other_uses))

    @contextmanager
    def _on_trial(self) -> Iterator[None]:
        objective = self.replica.objective
        with on_trial(objective.context) if isinstance(objective, OwnObjective) else nullcontext():
            yield

    def _assumptions(self) -> _Assumptions:
        held = Snapshot(self.replica.holders, without_values=None).tensors
        on_gpu = [each.live for each in held if each.live.is_cuda]
        model = Snapshot(self.replica.holders, without_values=on_gpu)
        return _Assumptions(model, set(storages_in(self.replica.tensors())))

    def _eager_result(
        self, examples: Tensors, trials: list[Tensor], assumptions: _Assumptions
    ) -> Tensors:
        """An error in here is the model's own."""
        for seed, rows in enumerate(trials):
            self._seed(seed)
            before = _host_generators()
            self._try_step(pick(examples, rows))
            if _host_generators() != before:
                raise _Uncapturable("each step draws random numbers on the host")
            assumptions.require()
        return _on_host(self._changing())

    def _try_step(self, batch: Tensors) -> None:
        with suppress(NotRepeatable):
            self._train_on(batch)
        objective = self.replica.objective
        for name in asked_of(objective.context) if isinstance(objective, OwnObjective) else ():
            raise _Uncapturable(f"the step reads ctx.{name}, which varies")

    def _record(self, batch: Tensors, assumptions: _Assumptions) -> _Graph:
        def step() -> None:
            self._train_on(batch)

        now = Snapshot(self.replica.holders, without_values=None)
        self._have_gradients = set()
        inputs = inputs_of(step)
        held = [each.memory for each in assumptions.model.tensors]
        if strays := inputs.difference(storages_in([held, batch, self.own_tensors()])):
            raise _Uncapturable(f"the step reads {_name_of(strays, now)}")
        assumptions.memory.update(inputs)
        assumptions.require()
        replay = graph_recording.record(step)
        return _Graph(batch, replay, assumptions, frozenset(), frozenset(self._have_gradients))

    def _require_same_result(
        self, graph: _Graph, examples: Tensors, trials: list[Tensor], eager: Tensors
    ) -> None:
        for seed, rows in enumerate(trials):
            self._replay(graph, examples, rows, seed)
        for name, value in self._changing().items():
            # Not bit for bit, since a few kernels differ that much between two eager runs.
            if not torch.allclose(value.cpu(), eager[name], rtol=1e-4, atol=1e-6, equal_nan=True):
                raise _Uncapturable(f"replayed and eager steps disagree on {name}")

    def _sums(self) -> Tensors:
        return (
            {"loss": self.loss_sum}
            | prefixed("gradient", self.gradient_sums)
            | prefixed("accumulated", self._accumulated)
            | prefixed("number", self.numbers.sums)
        )

    def _changing(self) -> Tensors:
        kept = prefixed("sum", self._sums()) | prefixed("optimizer", self.optimizer_state())
        return {name: each.detach() for name, each in (kept | self.replica.tensors()).items()}


def _name_of(strays: set[UntypedStorage], model: Snapshot) -> str:
    for held in model.tensors:
        if not strays.isdisjoint(storages_in(held.memory)):
            return f"{held.name}, which an earlier step has made"
    return "a tensor that is kept outside the model"


@contextmanager
def _any_error_as_uncapturable() -> Iterator[None]:
    try:
        yield
    except _Uncapturable:
        raise
    except Exception as error:
        raise _Uncapturable(one_line(error).partition("\n")[0]) from None


def _on_host(tensors: Tensors) -> Tensors:
    return {name: each.to("cpu", copy=True) for name, each in tensors.items()}


def _host_generators() -> list[object]:
    return [random.getstate(), repr(np.random.get_state()), torch.get_rng_state().numpy().tobytes()]
