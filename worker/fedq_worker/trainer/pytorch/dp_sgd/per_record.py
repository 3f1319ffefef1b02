"""Running a model on each record alone, so that none can affect another or leave a trace."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import structlog
import torch
from torch import Tensor
from torch.func import grad, vmap

from fedq_common.data.columns import rows_in
from fedq_common.errors import one_line
from fedq_common.tensors import Tensors
from fedq_common.training.losses import Objective
from fedq_worker.trainer.pytorch.devices import is_device_fault
from fedq_worker.trainer.pytorch.replica import Replica

log = structlog.get_logger()

# From the model's output and the record, as a batch of one.
Measure = Callable[[Any, Tensors], Tensor]


class PerRecordModel:
    """The model only ever sees copies of its tensors, so what it writes to them is lost.

    With `tolerant`, a record on which the model raises is left out. Otherwise the failure of a
    task could tell whether that record exists.
    """

    def __init__(
        self,
        replica: Replica,
        pulse: Callable[[], None],
        *,
        tolerant: bool,
        objective: Objective | None = None,
    ) -> None:
        self.objective = objective or replica.objective
        self._replica, self._pulse, self._tolerant = replica, pulse, tolerant
        self._originals = replica.parameters | replica.frozen | replica.live_buffers()
        self._places: list[tuple[Any, Any, str]] = []
        self._copies: Tensors = {}
        self._versions: dict[str, int] = {}
        self._at_once = sys.maxsize  # Until memory runs out, or vmap cannot follow the model.
        self._has_warned = False

    def gradients(self, batch: Tensors) -> Iterator[Tensors]:
        """Of each record's own loss, for some of the records at a time, one in each row."""

        def loss(trained: Tensors, record: Tensors) -> Tensor:
            return self.objective.loss(self._output(trained, record), record).reshape(())

        def trained() -> Tensors:
            parameters = self._replica.parameters.items()
            return {name: self._copies[name] for name, each in parameters if each.requires_grad}

        def together(records: Tensors) -> Tensors:
            each = vmap(grad(loss), in_dims=(None, 0), randomness="different")
            with torch.no_grad():
                found: Tensors = each(trained(), records)
            return found

        def alone(record: Tensors) -> Tensors:
            leaves = {name: each.detach().requires_grad_() for name, each in trained().items()}
            with torch.enable_grad():
                value = loss(leaves, record)
            # The model may have frozen some just now.
            leaves = {name: each for name, each in leaves.items() if each.requires_grad}
            found = torch.autograd.grad(value, list(leaves.values()), materialize_grads=True)
            return {name: each.to_dense()[None] for name, each in zip(leaves, found, strict=True)}

        return self._each(batch, together, alone)

    def measures(self, batch: Tensors, measure: Measure) -> Iterator[Tensor]:
        @torch.no_grad()
        def one(record: Tensors) -> Tensor:
            return measure(self._output({}, record), record)

        return self._each(batch, vmap(one, randomness="different"), lambda r: one(r)[None])

    def _output(self, trained: Tensors, record: Tensors) -> Any:
        inputs = {name: column.clone() for name, column in record.items()}
        tensors = self._copies | trained
        for holder, key, name in self._places:  # `_isolated` puts the originals back.
            holder[key] = tensors[name]
        return self.objective.output(self._replica.model, inputs, self._replica.call)

    def _each(
        self, batch: Tensors, together: Callable[[Tensors], Any], alone: Callable[[Tensors], Any]
    ) -> Iterator[Any]:
        records = {name: column.unsqueeze(1) for name, column in batch.items()}
        row, rows = 0, rows_in(batch)
        self._take_snapshot()
        while row < rows and self._at_once > 1:
            self._pulse()
            part = slice(row, min(row + self._at_once, rows))
            try:
                with self._isolated():
                    found = together({name: column[part] for name, column in records.items()})
            except torch.OutOfMemoryError:
                self._at_once = (part.stop - row) // 2
            except Exception as error:
                self._replica.log.info(
                    "taking one record at a time, which is slower", reason=one_line(error)
                )
                self._at_once = 1
            else:
                row = part.stop
                yield found
        for index in range(row, rows):
            self._pulse()
            yield from self._alone({name: each[index] for name, each in records.items()}, alone)

    def _take_snapshot(self) -> None:
        """Anew for each batch, since the model may have updated itself after a step."""
        self._originals |= self._replica.live_buffers()
        self._snapshot = self._replica.snapshot()
        self._originals |= self._snapshot.views
        names = {tensor: name for name, tensor in self._originals.items()}
        self._places = [
            (holder, key, names[tensor]) for holder, key, tensor in self._snapshot.places_of(names)
        ]

    def _alone(self, record: Tensors, run: Callable[[Tensors], Any]) -> list[Any]:
        try:
            with self._isolated():
                return [run(record)]
        except Exception as error:
            if not self._tolerant or is_device_fault(error, self._replica.device):
                raise
            if not self._has_warned:
                log.warning("leaving out records that the model fails on", reason=one_line(error))
            self._has_warned = True
            return []

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        for name, original in self._originals.items():
            if name not in self._versions or self._versions[name] != self._copies[name]._version:
                self._copies[name] = original.detach().clone()
                # Frozen weights can be far larger than a gradient, so theirs last until written
                # to. Not under a limit, since a write through `.data` leaves the version as it is.
                if name in self._replica.frozen and not self._tolerant:
                    self._versions[name] = self._copies[name]._version
        # Or `torch.empty` could show one record what another has left in memory.
        switches: Any = torch.utils.deterministic
        fills = switches.fill_uninitialized_memory
        switches.fill_uninitialized_memory = fills or self._tolerant
        try:
            yield
        finally:
            switches.fill_uninitialized_memory = fills
            self._snapshot.restore()
