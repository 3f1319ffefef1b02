"""The training step as a CUDA graph: one launch in place of hundreds.

A graph repeats the kernels it saw and nothing else, so whatever the model does in Python is
frozen. Each capture is therefore compared with eager steps before it is trusted.
"""

import random
import time
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import structlog
import torch
from torch import Tensor

from fedq_common.columns import TARGET
from fedq_common.errors import one_line
from fedq_common.models import keeping_globals
from fedq_common.tensors import Tensors, prefixed, under
from fedq_worker.trainer.devices import held_bytes, seed_device
from fedq_worker.trainer.feeds import pick
from fedq_worker.trainer.replica import Replica
from fedq_worker.trainer.stepper import Stepper, StepRule, why_not_fused
from fedq_worker.trainer.streams import cuda_streams

log = structlog.get_logger()

Step = Callable[[], None]

_WARM_UP_STEPS = 3
_CHECKED_STEPS = 4
# Each graph keeps its own activations, so clients with many batch sizes must not add up.
_MAX_GRAPHS = 4


def stepper_for(replica: Replica, rule: StepRule) -> Stepper:
    if replica.device.type != "cuda":
        return Stepper(replica, rule, fused=False)
    if reason := why_not_fused(replica, rule.optimizer):
        _say_why_eager(reason)
        return Stepper(replica, rule, fused=False)
    return CapturingStepper(replica, rule, record_cuda_graph)


def _say_why_eager(reason: str) -> None:
    log.warning("training eagerly, which is slower: the step cannot be captured", reason=reason)


def record_cuda_graph(step: Step) -> Step:
    """Run `step` a few times, then return a function that replays its kernels.

    The graph draws from the random generator state that is current now, which is its lane's.
    """
    lane, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
    stream = cuda_streams(lane.device).capturing
    stream.wait_stream(lane)
    try:
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_STEPS):
                step()
            _refuse_host_reads(step)
            try:
                with (
                    _own_cublas_workspaces(),
                    torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
                ):
                    step()
            except Exception:
                _leave_capture_mode(stream)
                raise
    finally:
        lane.wait_stream(stream)
    return graph.replay


@contextmanager
def _own_cublas_workspaces() -> Iterator[None]:
    """Torch keeps them by stream, so graphs that replay side by side would write to the same one.

    Those made during a capture lie in that graph's own memory. Inductor's graphs do the same.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def _refuse_host_reads(step: Step) -> None:
    """Find the usual obstacle, such as `.item()`, without the cost of a broken capture."""
    with warnings.catch_warnings(action="ignore"):  # Torch announces this mode as a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _leave_capture_mode(stream: torch.cuda.Stream) -> None:
    """The random generator believes a broken capture to be under way until another one ends."""
    graph = torch.cuda.CUDAGraph()
    with (
        suppress(RuntimeError),
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
    ):
        torch.zeros(1, device=stream.device)


class _Graph(NamedTuple):
    batch: Tensors
    replay: Step


class _Uncapturable(Exception):
    pass


class CapturingStepper(Stepper):
    """Replays full batches from a graph. An epoch's short last batch is one eager step."""

    def __init__(self, replica: Replica, rule: StepRule, record: Callable[[Step], Step]) -> None:
        super().__init__(replica, rule, fused=True)
        self._record = record
        self._graphs: dict[Hashable, _Graph] = {}
        self.replayed_steps = 0

    def step(self, examples: Tensors, rows: Tensor, *, seed: int, short: bool) -> None:
        graph = None if short or self.why_eager else self._graph_for(examples, rows)
        if graph:
            self._replay(graph, examples, rows, seed)
            self.replayed_steps += 1
        else:
            super().step(examples, rows, seed=seed, short=short)

    def _replay(self, graph: _Graph, examples: Tensors, rows: Tensor, seed: int) -> None:
        # A replay reads the generator's seed afresh, so dropout draws what an eager step would.
        seed_device(self.replica.device, seed)
        for name, column in examples.items():
            torch.index_select(column, 0, rows, out=graph.batch[name])
        graph.replay()

    def _graph_for(self, examples: Tensors, rows: Tensor) -> _Graph | None:
        shapes = (rows.shape, *[(k, v.dtype, v.shape[1:]) for k, v in examples.items()])
        if shapes not in self._graphs and len(self._graphs) < _MAX_GRAPHS:
            before, started = held_bytes(self.replica.device), time.perf_counter()
            self._add_graph(shapes, examples, rows)
            self.is_captured = bool(self._graphs)
            self.captured_bytes += max(0, held_bytes(self.replica.device) - before)
            self.capture_seconds += time.perf_counter() - started
        return self._graphs.get(shapes)

    def _add_graph(self, shapes: Hashable, examples: Tensors, rows: Tensor) -> None:
        start, attributes = self._snapshot(), self.replica.attributes()
        try:
            # Only a lane's first client captures, and its strategy may draw after the steps.
            with keeping_globals():
                self._graphs[shapes] = self._capture(examples, rows, start)
        except _Uncapturable as why:
            self.why_eager = str(why)
            self._graphs.clear()
            _say_why_eager(self.why_eager)
        self._restore(start)
        self.replica.set_attributes(attributes)

    def _capture(self, examples: Tensors, rows: Tensor, start: Tensors) -> _Graph:
        trials = [(rows + shift) % len(examples[TARGET]) for shift in range(_CHECKED_STEPS)]
        for seed, trial in enumerate(trials):
            self._seed(seed)
            before = self._host_state()
            self._train_on(pick(examples, trial))
            if self._host_state() != before:
                raise _Uncapturable("each step changes an attribute or draws on the host")
        eager = self._snapshot()

        batch = pick(examples, rows)
        try:
            graph = _Graph(batch, self._record(lambda: self._train_on(batch)))
        except Exception as error:
            raise _Uncapturable(one_line(error.__context__ or error).splitlines()[0]) from None

        self._restore(start)
        for seed, trial in enumerate(trials):
            self._replay(graph, examples, trial, seed)
        for name, value in self._snapshot().items():
            # Not bit for bit, since a few kernels differ that much between two eager runs.
            if not torch.allclose(value, eager[name], rtol=1e-4, atol=1e-6, equal_nan=True):
                raise _Uncapturable(f"replayed and eager steps disagree on {name}")
        return graph

    def _host_state(self) -> list[object]:
        """What a step may change that no graph would."""
        state = [self.replica.attributes(), random.getstate(), repr(np.random.get_state())]
        if self.replica.device.type != "cpu":
            state.append(torch.get_rng_state().tolist())
        return list(state)

    def _changing(self) -> Tensors:
        sums = prefixed("sum", {"loss": self.loss_sum} | prefixed("gradient", self.gradient_sums))
        return sums | self.replica.parameters | dict(self.replica.model.named_buffers())

    def _snapshot(self) -> Tensors:
        live = self._changing() | prefixed("optimizer", self.optimizer_state())
        return {name: tensor.detach().clone() for name, tensor in live.items()}

    @torch.no_grad()
    def _restore(self, snapshot: Tensors) -> None:
        for name, tensor in self._changing().items():
            tensor.copy_(snapshot[name])
        self.load_optimizer_state(under("optimizer", snapshot))
