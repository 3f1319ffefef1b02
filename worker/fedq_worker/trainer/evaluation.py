"""Scoring a model on every held-out example."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedq_protos.reports import Scored
from fedq_worker.trainer.replica import Replica


@torch.no_grad()
def evaluate(
    replica: Replica, x: Tensor, y: Tensor, batch_size: int, pulse: Callable[[], None]
) -> Scored:
    replica.model.eval()
    loss_sum = torch.zeros((), dtype=torch.float64, device=replica.device)
    correct, predictions = torch.zeros_like(loss_sum), torch.zeros_like(loss_sum)
    for inputs, targets in zip(x.split(batch_size), y.split(batch_size), strict=True):
        # A copy, since a model may change its input in place and the data is cached.
        output = replica.model(inputs.clone())
        loss_sum.add_(replica.objective.loss(output, targets).reshape(()), alpha=len(inputs))
        if (hits := replica.objective.hits(output, targets)) is not None:
            correct += hits.nansum(dtype=torch.float64)
            predictions += (~hits.isnan()).sum()
        pulse()
    accuracy = correct.item() / predictions.item() if predictions else None
    return Scored(loss=loss_sum.item() / len(x), accuracy=accuracy)
