"""Running a model over every example of a shard, to score it or to keep its outputs."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fedq_common.tensors import Tensors
from fedq_common.training.losses import scores_in, with_batch_axis
from fedq_protos.reports import EvaluateOutcome
from fedq_worker.trainer.pytorch.replica import Replica


@torch.no_grad()
def evaluate(replica: Replica, batches: Iterable[Tensors]) -> EvaluateOutcome:
    replica.enter_eval_mode()
    loss_sum = torch.zeros((), dtype=torch.float64, device=replica.device)
    terms, correct, predictions = (torch.zeros_like(loss_sum) for _ in range(3))
    for batch in batches:
        with replica.autocasting():
            output = replica.output(batch)
            loss = replica.objective.loss(output, batch)
        terms += (count := replica.objective.terms(output, batch))
        loss_sum += loss.reshape(()).double() * count
        if (hits := replica.objective.hits(output, batch)) is not None:
            correct += hits.nansum(dtype=torch.float64)
            predictions += (~hits.isnan()).sum()
    accuracy = correct.item() / predictions.item() if predictions else None
    return EvaluateOutcome(loss=(loss_sum / terms).item(), accuracy=accuracy)


@torch.no_grad()
def predict(replica: Replica, batches: Iterable[Tensors]) -> Iterator[Tensor]:
    replica.enter_eval_mode()
    for batch in batches:
        with replica.autocasting():
            scores = scores_in(replica.output(batch), replica.objective.entry).cpu()
        if replica.arithmetic.precision == "bf16" and scores.dtype == torch.bfloat16:
            scores = scores.float()
        yield with_batch_axis(scores, len(next(iter(batch.values()))))


def write_table(
    outputs: Iterable[Tensor],
    rows: Sequence[int],
    loss: object,
    classes: list[str] | None,
    path: Path,
) -> None:
    """A line for each example: its number, the class chosen if any, and the model's outputs."""
    with path.open("w", encoding="utf-8", newline="") as file:
        table, done = csv.writer(file), 0
        for batch in outputs:
            scores = batch.reshape(len(batch), -1).double()
            chosen = _chosen_classes(scores, loss)
            if not done:
                names = [f"output_{index}" for index in range(scores.shape[1])]
                table.writerow(["row", *(["prediction"] if chosen else []), *names])
            for index, values in enumerate(scores.tolist()):
                label = [_name(chosen[index], classes)] if chosen else []
                table.writerow([rows[done + index] + 1, *label, *(f"{v:.9g}" for v in values)])
            done += len(batch)


def _chosen_classes(scores: Tensor, loss: object) -> list[int] | None:
    if loss == "bce" and scores.shape[1] == 1:
        return (scores[:, 0] > 0).long().tolist()
    return scores.argmax(1).tolist() if loss in ("cross_entropy", "nll") else None


def _name(index: int, classes: list[str] | None) -> str | int:
    return classes[index] if classes and index < len(classes) else index
