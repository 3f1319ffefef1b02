"""Letting into the fold only what is a usable update."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from fedq_common.batches import examples_in
from fedq_common.fold import is_averaged, sum_dtype
from fedq_common.tensors import Spec, TensorFile, mismatches, slices
from fedq_coordinator.spool import Spool
from fedq_coordinator.tally import LeftOut
from fedq_protos.reports import ClientOutcome, Failed, Result, Trained
from fedq_protos.tasks import Assignment

_SLICE_ELEMENTS = 2**22
_HEADER_BYTES_PER_TENSOR = 1024


@dataclass(frozen=True)
class Contribution:
    """One client's update, or a group's sum of n·x, checked and in the spool."""

    task: str
    assignments: list[Assignment]
    outcomes: list[ClientOutcome]
    update: TensorFile | None  # None from a client with no examples
    states: dict[str, Path]
    seconds: float

    @property
    def position(self) -> int:
        return self.assignments[0].position

    @property
    def examples(self) -> int:
        return sum(outcome.examples for outcome in self.outcomes)

    @property
    def is_sum(self) -> bool:
        return len(self.assignments) > 1


class Checker:
    def __init__(self, weights: TensorFile, parameters: list[str], spool: Spool) -> None:
        self._specs = weights.specs
        self._spool = spool
        # An attention mask, for one, holds infinities by design.
        self._unbounded = {
            name for name in weights.specs.keys() - parameters if weights.read(name).isinf().any()
        }

    def check(self, assignments: list[Assignment], result: Result) -> Contribution:
        """Raises LeftOut."""
        outcome = result.outcome
        if isinstance(outcome, Failed):
            raise LeftOut(outcome.reason, traceback=outcome.traceback)
        if not isinstance(outcome, Trained) or (
            [each.client for each in outcome.clients] != [each.client for each in assignments]
        ):
            raise LeftOut("the result is not for the clients of its task")
        for assignment, client in zip(assignments, outcome.clients, strict=True):
            if client.examples != (expected := examples_in(assignment)):
                raise LeftOut(f"it reported {client.examples} examples, but was given {expected}")

        update = None
        if any(client.examples for client in outcome.clients):
            if outcome.update is None:
                raise LeftOut("the result has no update")
            path = self._spool.path(result, outcome.update.id)
            update = self._check_update(path, summed=len(assignments) > 1)
        if not all(math.isfinite(client.loss_sum) for client in outcome.clients):
            raise LeftOut("its training loss is NaN or infinite")
        states = {
            c.client: self._spool.path(result, c.state.id) for c in outcome.clients if c.state
        }
        return Contribution(
            result.task, assignments, outcome.clients, update, states, outcome.seconds
        )

    def _check_update(self, path: Path, *, summed: bool) -> TensorFile:
        expected = self._specs
        if summed:
            expected = {
                name: Spec(sum_dtype(dtype), shape) for name, (dtype, shape) in expected.items()
            }
        try:
            update = TensorFile(path)
        except ValueError as error:
            raise LeftOut(f"its update is unreadable: {error}") from error
        if problems := mismatches(expected, update.specs):
            tensor, problem = next(iter(problems.items()))
            raise LeftOut(problem, tensor)
        limit = sum(
            s.numel * s.dtype.itemsize + _HEADER_BYTES_PER_TENSOR for s in expected.values()
        )
        if (size := path.stat().st_size) > limit:
            raise LeftOut(f"its update has {size} bytes, where the model needs at most {limit}")
        for name, spec in expected.items():
            if is_averaged(spec.dtype) and not self._is_finite(update, name):
                raise LeftOut(f"tensor {name!r} holds NaN or infinity", name)
        return update

    def _is_finite(self, update: TensorFile, name: str) -> bool:
        for part in slices(update.specs[name].numel, _SLICE_ELEMENTS):
            values = update.read(name, part)
            if not (~values.isnan() if name in self._unbounded else torch.isfinite(values)).all():
                return False
        return True
