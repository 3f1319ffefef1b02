"""Checking each uploaded update before it is merged."""

import math
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from fedq_common.data.batches import examples_in
from fedq_common.strategies.base import Strategy
from fedq_common.tensors import (
    Spec,
    TensorFile,
    load_tensors,
    mismatches,
    peak,
    save_tensors,
    slices,
    under,
)
from fedq_common.updates.pairwise_sum import is_averaged, sum_dtype
from fedq_common.updates.transforms import transforms_of
from fedq_coordinator.aggregation.left_out import LeftOut
from fedq_coordinator.dispatch.spool import Spool
from fedq_coordinator.state.store import StoredRun
from fedq_protos.metrics import is_figure_name
from fedq_protos.names import POOL, Blob
from fedq_protos.reports import ClientOutcome, Failed, ReceiptOutcome, Result, TrainOutcome
from fedq_protos.shards import FlowerData
from fedq_protos.tasks import Assignment

_SLICE_ELEMENTS = 2**18
_HEADER_BYTES_PER_TENSOR = 1024
_LARGEST_LOSS = 1e300  # So that a sum of them is finite too.

Trained = TypeVar("Trained", TrainOutcome, ReceiptOutcome)


class NewState(NamedTuple):
    blob: Blob
    spooled: Path | None  # None where a private site has kept it.


@dataclass(frozen=True)
class CheckedUpdate:
    """One client's update, or a group's sum of n·x: checked, dense and in the spool."""

    position: int
    assignments: list[Assignment]
    outcomes: list[ClientOutcome]
    update: TensorFile | None  # None from a client with no examples
    states: dict[str, NewState]
    seconds: float
    lanes: int
    staleness: int | None = None  # Rounds since its task was issued, if rounds are asynchronous.

    @property
    def examples_by_client(self) -> dict[str, int]:
        return {outcome.client: outcome.examples for outcome in self.outcomes}

    @property
    def examples(self) -> int:
        return sum(outcome.examples for outcome in self.outcomes)

    @property
    def is_sum(self) -> bool:
        return len(self.assignments) > 1


class UpdateChecker:
    """Knows the tensors that an update must have. It reads only the spool, and keeps no result."""

    def __init__(self, run: StoredRun, strategy: Strategy, spool: Spool) -> None:
        self._run, self._spool = run, spool
        self._transforms = transforms_of(strategy, run.plan.job.resolved_compression)
        weights, parameters = TensorFile(run.blobs.path(run.head.weights)), run.plan.parameters
        trained = {name: weights.specs[name] for name in parameters}
        self._specs = weights.specs | strategy.further_specs(trained)
        # An attention mask, for one, holds infinities by design.
        self._unbounded = {
            name for name in weights.specs.keys() - parameters if weights.read(name).isinf().any()
        }
        self._unpacking = threading.Lock()  # Each takes the memory of a whole model.

    def check(self, assignments: list[Assignment], result: Result) -> CheckedUpdate:
        """Raises LeftOut."""
        outcome = require_as_assigned(assignments, result, TrainOutcome)
        update = None
        if any(client.examples for client in outcome.clients):
            if outcome.update is None:
                raise LeftOut("the result has no update")
            path = self._spool.path(result, outcome.update.id)
            update = self._check_update(path, outcome.clients)
        if not all(abs(client.loss_sum) < _LARGEST_LOSS for client in outcome.clients):
            raise LeftOut("its training loss is NaN or infinite")
        for key, value in (pair for client in outcome.clients for pair in client.numbers.items()):
            if not (abs(value) < _LARGEST_LOSS and is_figure_name(key)):
                raise LeftOut(f"it gave {value} as {key!r}, which cannot be recorded")
        states = {
            client.client: state
            for assignment, client in zip(assignments, outcome.clients, strict=True)
            if (state := self._check_state(result, assignment, client))
        }
        position = assignments[0].position
        return CheckedUpdate(
            position, assignments, outcome.clients, update, states, outcome.seconds, outcome.lanes
        )

    def _check_update(self, path: Path, clients: list[ClientOutcome]) -> TensorFile:
        summed = len(clients) > 1
        weight = 1 if summed else clients[0].examples
        expected = {
            name: Spec(sum_dtype(spec.dtype), spec.shape) if summed else spec
            for name, spec in self._specs.items()
        }
        try:
            update = TensorFile(path)
            if self._transforms:
                update = self._decoded(path)
        except ValueError as error:
            raise LeftOut(f"its update is unreadable: {error}") from error
        _require_match(expected, update.specs)
        limit = sum(spec.nbytes + _HEADER_BYTES_PER_TENSOR for spec in expected.values())
        if (size := path.stat().st_size) > limit:
            raise LeftOut(f"its update has {size} bytes, where the model needs at most {limit}")
        for name in expected:
            most = _peak(update, name)
            if math.isnan(most) or (math.isinf(most) and name not in self._unbounded):
                raise LeftOut(f"tensor {name!r} holds NaN or infinity", name)
            if most and name not in self._unbounded and most * weight > _largest(expected[name]):
                raise LeftOut(f"tensor {name!r} holds {most:.3g}, too large to average", name)
        return update

    def _decoded(self, path: Path) -> TensorFile:
        run, dense_path = self._run, path.with_name(f"{path.name}.dense")
        with self._unpacking:
            update, weights = load_tensors(path), TensorFile(run.blobs.path(run.head.weights))
            for transform in reversed(self._transforms):
                start = (
                    (k, weights.read(k).view(self._specs[k].shape)) for k in run.plan.parameters
                )
                update = transform.decode(update, start, self._specs)
                _require_match(self._specs, {name: Spec.of(each) for name, each in update.items()})
            save_tensors(update, dense_path)
        return TensorFile(dense_path)

    def _check_state(
        self, result: Result, given: Assignment, done: ClientOutcome
    ) -> NewState | None:
        personal, is_at_site = self._run.plan.blueprint.personal, given.shard.site != POOL
        if is_at_site and done.kept:
            return NewState(done.kept, None)
        if is_at_site or done.state is None:
            if done.examples and (given.state or personal):
                raise LeftOut("the result lacks the client's new state")
            return None
        try:
            state = TensorFile(self._spool.path(result, done.state.id))
        except ValueError as error:
            raise LeftOut(f"its state is unreadable: {error}") from error
        if personal:
            expected = TensorFile(self._run.blobs.path(personal)).specs
            _require_match(expected, under("personal", state.specs))
        for name in state.specs:
            if math.isnan(_peak(state, name)):
                raise LeftOut(f"its state's tensor {name!r} holds NaN", name)
        return NewState(done.state.blob, state.path)


def require_as_assigned(
    assignments: list[Assignment], result: Result, kind: type[Trained]
) -> Trained:
    outcome = result.outcome
    if isinstance(outcome, Failed):
        raise LeftOut(outcome.reason, traceback=outcome.traceback, cause="failed")
    if not isinstance(outcome, kind) or (
        [each.client for each in outcome.clients] != [each.client for each in assignments]
    ):
        raise LeftOut("the result is not for the clients of its task")
    for assignment, client in zip(assignments, outcome.clients, strict=True):
        is_known = not isinstance(assignment.shard.source, FlowerData)
        if client.examples != (expected := examples_in(assignment)) and is_known:
            raise LeftOut(f"it reported {client.examples} examples, but was given {expected}")
    return outcome


def _require_match(expected: dict[str, Spec], found: dict[str, Spec]) -> None:
    for tensor, problem in mismatches(expected, found).items():
        raise LeftOut(problem, tensor)


def _peak(file: TensorFile, name: str) -> float:
    """The largest magnitude, or NaN if there is one. 0 for a tensor that is not averaged."""
    spec = file.specs[name]
    parts = slices(spec.numel if is_averaged(spec.dtype) else 0, _SLICE_ELEMENTS)
    peaks = [peak(file.read(name, part)) for part in parts]
    return math.nan if any(map(math.isnan, peaks)) else max(peaks, default=0)


def _largest(spec: Spec) -> float:
    return torch.finfo(sum_dtype(spec.dtype)).max
