"""A client's place in its data, which follows from its step counter alone."""

from collections.abc import Iterator
from typing import NamedTuple

from fedq_protos.tasks import Assignment


class Batch(NamedTuple):
    step: int
    epoch: int
    rows: slice  # of the epoch's order


def steps_per_epoch(rows: int, batch_size: int) -> int:
    return -(-rows // batch_size)


def batches(work: Assignment) -> Iterator[Batch]:
    rows, size = work.shard.rows, work.batch_size
    for step in range(work.first_step, work.first_step + work.steps):
        epoch, index = divmod(step, steps_per_epoch(rows, size))
        yield Batch(step, epoch, slice(index * size, min((index + 1) * size, rows)))


def examples_in(work: Assignment) -> int:
    """How many examples the assignment consumes, repeats included: its weight in the mean."""

    def before(step: int) -> int:
        epochs, index = divmod(step, steps_per_epoch(work.shard.rows, work.batch_size))
        return epochs * work.shard.rows + index * work.batch_size

    return before(work.first_step + work.steps) - before(work.first_step) if work.steps else 0
