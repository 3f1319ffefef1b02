"""A task's examples as batches on the device: held there if they fit, and otherwise streamed."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedq_common.data.shard_data import BatchPlan, ShardData
from fedq_common.data.table import Table
from fedq_common.tensors import Tensors
from fedq_worker.trainer.pytorch.streams import Streams

_LOADING_BYTES = 2**26
# Up to here, reading it all costs less than first finding out whether it will fit.
_SMALL_BYTES = 2**20


class Feed(Protocol):
    # Whether it uses the seeds in a plan.
    may_draw: bool
    # Whether an example's shape or values may depend on the others in its batch.
    joins_rows: bool

    def batches(self, plan: BatchPlan) -> Iterator[tuple[Tensors, Tensor]]:
        """For each batch, some columns on the device, and which of their rows it is."""


def pick(columns: Tensors, rows: Tensor) -> Tensors:
    """Copies, so a model may change its input in place."""
    return {name: column.index_select(0, rows) for name, column in columns.items()}


class Streamed:
    may_draw = True

    def __init__(
        self,
        shard_data: ShardData,
        cast: Callable[[Tensors], Tensors],
        device: torch.device,
        streams: Streams,
    ) -> None:
        self._shard_data, self._cast, self._device, self._streams = (
            shard_data,
            cast,
            device,
            streams,
        )
        self.joins_rows = shard_data.joins_rows

    def batches(self, plan: BatchPlan) -> Iterator[tuple[Tensors, Tensor]]:
        for stored, (_, rows) in zip(self._shard_data.batches(plan), plan, strict=True):
            columns = self._streams.send(self._cast(stored))
            yield columns, torch.arange(len(rows), device=self._device)

    def held(self, room: int) -> "Resident | None":
        """None if it does not fit, or is a Dataset, whose transforms must run for every batch."""
        if self.joins_rows or not isinstance(whole := self._shard_data.whole, Table):
            return None
        rows = self._shard_data.rows
        if rows * sum(each[:1].nbytes for each in whole.columns.values()) <= _SMALL_BYTES:
            everything = self._cast(self._shard_data.take(np.arange(rows)))
            fits = sum(each.nbytes for each in everything.values()) <= room
            return Resident(self._streams.send(everything), self._streams) if fits else None
        first = self._cast(self._shard_data.take([0]))
        row_bytes = sum(column.nbytes for column in first.values())
        if rows * row_bytes > room:
            return None
        columns = {
            name: torch.empty(rows, *each.shape[1:], dtype=each.dtype, device=self._device)
            for name, each in first.items()
        }
        for start in range(0, rows, step := max(1, _LOADING_BYTES // row_bytes)):
            stored = self._shard_data.take(np.arange(start, min(start + step, rows)))
            piece = self._streams.send(self._cast(stored))
            for name, column in columns.items():
                column[start : start + step] = piece[name]
        return Resident(columns, self._streams)


class Resident:
    may_draw = joins_rows = False

    def __init__(self, columns: Tensors, streams: Streams) -> None:
        self._columns, self._streams, self._filled = columns, streams, streams.mark()
        self.nbytes = sum(column.nbytes for column in columns.values())

    def batches(self, plan: BatchPlan) -> Iterator[tuple[Tensors, Tensor]]:
        # Another lane may have loaded it, and the cache may drop it while this one still reads.
        self._streams.follow(self._filled, keeping=self._columns.values())
        order = torch.from_numpy(np.concatenate([rows for _, rows in plan]))
        order = self._streams.send({"rows": order})["rows"]
        for rows in order.split_with_sizes([len(rows) for _, rows in plan]):
            yield self._columns, rows
