"""Running a model over every example of a shard, to score it or to keep its outputs."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from fedq_common.data.columns import TARGET, rows_in
from fedq_common.data.predictions import (
    PREDICTION,
    as_cells,
    chosen_classes,
    loss_behind,
    outputs,
    probabilities,
)
from fedq_common.errors import InvalidInput
from fedq_common.metrics.tally import Tally
from fedq_common.tensors import Tensors
from fedq_common.training.figures import Means, recordable
from fedq_common.training.losses import scores_in, with_batch_axis
from fedq_protos.model_spec import ModelSpec
from fedq_protos.reports import CountOutcome, EvaluateOutcome
from fedq_worker.trainer.pytorch.replica import Replica


@torch.no_grad()
def evaluate(
    replica: Replica,
    batches: Iterable[Tensors],
    tally: Tally | None = None,
    *,
    is_trial: bool = False,
) -> EvaluateOutcome:
    """In a trial on a few rows, the user's numbers need not be finite."""
    scoring, tally, means = replica.scoring, tally or Tally(), Means(replica.device)
    replica.enter_eval_mode()
    scoring.begin_pass(replica.model)
    loss_sum = torch.zeros((), dtype=torch.float64, device=replica.device)
    terms, correct, predictions = (torch.zeros_like(loss_sum) for _ in range(3))
    for batch in batches:
        with replica.autocasting():
            output = replica.output(batch, scoring)
            loss = scoring.loss(output, batch) if scoring.has_loss else torch.zeros_like(loss_sum)
        terms += (count := scoring.terms(output, batch))
        loss_sum += loss.reshape(()).double() * count
        if (hits := scoring.hits(output, batch)) is not None:
            correct += hits.nansum(dtype=torch.float64)
            predictions += (~hits.isnan()).sum()
        means.add(scoring.numbers(output), rows_in(batch))
        if tally.is_wanted:
            tally.add(scoring.predictions(output, batch))
    returned = means.result() | scoring.end_pass(replica.model)
    own_loss = {"loss": returned.pop("loss").item()} if "loss" in returned else {}  # It may be NaN.
    values, statistics = tally.result()
    for key in returned.keys() & tally.keys:
        raise InvalidInput(f"scoring gives {key!r}, which is among evaluate.metrics too; keep one")
    return EvaluateOutcome(
        loss=(loss_sum / terms).item(),
        accuracy=correct.item() / predictions.item() if predictions else None,
        has_loss=scoring.has_loss and bool(terms),
        numbers=({} if is_trial else recordable(returned, "scoring")) | own_loss | values,
        statistics=statistics,
    )


def count_labels(batches: Iterable[Tensors], blueprint: ModelSpec) -> CountOutcome:
    outputs, total = (blueprint.casting.output_shape or [1])[0], torch.tensor(0)
    for labels in (batch[TARGET].cpu() for batch in batches):
        if blueprint.loss == "bce":
            is_yes = labels.reshape(len(labels), outputs, -1) > 0.5
            total = total + torch.stack([(~is_yes).sum((0, 2)), is_yes.sum((0, 2))], 1).flatten()
        else:
            labels = labels.argmax(1) if labels.is_floating_point() else labels
            total = total + labels[labels >= 0].bincount(minlength=outputs)
    return CountOutcome(counts=total.tolist())


@torch.no_grad()
def predict(replica: Replica, batches: Iterable[Tensors]) -> Iterator[Tensor]:
    replica.enter_eval_mode()
    for batch in batches:
        with replica.autocasting():
            scores = scores_in(replica.output(batch, replica.plain), replica.plain.entry).cpu()
        if replica.arithmetic.precision == "bf16" and scores.dtype == torch.bfloat16:
            scores = scores.float()
        yield with_batch_axis(scores, rows_in(batch))


def write_table(
    batches: Iterable[Tensor],
    rows: Sequence[int],
    blueprint: ModelSpec,
    classes: list[str] | None,
    ids: tuple[str, Iterable[str]] | None,
    path: Path,
) -> None:
    """A line for each example: its number, any class, the outputs, any id and probabilities.

    `ids` is a column's name, and its cells in all the rows of the file.
    """
    wanted = set(rows) if ids else set()
    own_ids = (cell for row, cell in enumerate(ids[1] if ids else ()) if row in wanted)
    with path.open("w", encoding="utf-8", newline="") as file:
        table, done = csv.writer(file), 0
        for batch in batches:
            scores = batch.reshape(len(batch), -1).double()
            chosen = chosen_classes(scores, blueprint.loss_options.like or blueprint.loss, classes)
            columns: list[tuple[str, Sequence[object]]] = [
                ("row", [row + 1 for row in rows[done : done + len(batch)]]),
                *([(PREDICTION, chosen)] if chosen else []),
                *outputs(scores).items(),
                *([(ids[0], list(islice(own_ids, len(batch))))] if ids else []),
                *probabilities(scores, loss_behind(blueprint), classes).items(),
            ]
            names, cells = zip(*columns, strict=True)
            table.writerows(map(as_cells, [*[names] * (not done), *zip(*cells, strict=True)]))
            done += len(batch)
