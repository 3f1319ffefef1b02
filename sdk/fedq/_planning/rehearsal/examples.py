"""The batches of a rehearsal: few rows, in the pattern of sizes that real clients will have."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from fedq_common.data.columns import TARGET, rows_in
from fedq_common.tensors import Tensors
from fedq_protos.job import Job

_FULL_ROWS = 3


class Pace(NamedTuple):
    """A client's first round, with epochs of one full batch and perhaps a short one."""

    batch_size: int
    last_rows: int
    steps: int

    @property
    def rows(self) -> int:
        return self.batch_size + self.last_rows

    @property
    def first_step(self) -> int:
        return int(self.steps == 1 and self.last_rows > 0)

    def sizes(self) -> list[int]:
        epoch = [self.batch_size, self.last_rows] if self.last_rows else [self.batch_size]
        return (epoch * self.steps)[self.first_step :][: self.steps]

    def smaller(self) -> "Pace":
        """A batch of one stays one, and a short batch stays shorter than a full one."""
        size, last = min(self.batch_size, _FULL_ROWS), min(self.last_rows, _FULL_ROWS - 1)
        return self._replace(batch_size=size, last_rows=last)


def pace_of(rows: int, batch_size: int, steps: int | None, epochs: int, rounds: int) -> Pace:
    size = min(batch_size, rows)
    full, last = divmod(rows, size)
    per_epoch = full + bool(last)
    steps = steps or per_epoch * epochs
    if not last or steps * rounds < per_epoch:
        return Pace(size, 0, min(steps, 2))
    return Pace(size, last, min(steps, 3 if steps > per_epoch else 2))


def training_paces(job: Job, rows: Mapping[str, int]) -> dict[str, Pace]:
    """By client, for one client of each kind."""
    train, kinds = job.train, dict[Pace, tuple[str, Pace]]()
    for place, (client, count) in enumerate(rows.items()):
        if count:
            size = train.batch_size[place % len(train.batch_size)]
            pace = pace_of(count, size, train.steps, train.epochs or 1, job.rounds)
            if job.protects == "record":  # Its batches are drawn, and its records run alone.
                pace = Pace(2, 0, 1)
            kinds.setdefault(pace.smaller(), (client, pace))
    return dict(kinds.values())


def repeated(batch: Tensors, rows: int, start: int = 0) -> Tensors:
    picks = torch.arange(start, start + rows) % rows_in(batch)
    return {name: column[picks] for name, column in batch.items()}


def relabelled(batch: Tensors, classes: int) -> Iterator[Tensors]:
    """With labels that differ between rows, of each kind that a loss of the user's might take."""
    if (labels := batch.get(TARGET)) is None:
        return
    cycle = torch.tensor([0, 1, 0, 2])[torch.arange(len(labels)) % 4] % classes
    if labels.is_floating_point():
        fractions = torch.rand(labels.shape, generator=torch.Generator().manual_seed(0))
        kinds = [0.1 + 0.8 * fractions, fractions > 0.5]
        if labels.ndim == 2:
            kinds.append(torch.nn.functional.one_hot(cycle % labels.shape[1], labels.shape[1]))
    elif labels[0].numel() == 1:
        kinds = [cycle]
    else:  # Alike in every row, so that none has more labels that count than another.
        kinds = [(torch.arange(labels[0].numel()) % classes).repeat(len(labels))]
    for each in kinds:
        yield batch | {TARGET: each.to(labels.dtype).view(labels.shape)}
