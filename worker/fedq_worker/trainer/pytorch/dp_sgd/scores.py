"""Loss and accuracy with noise: clamped record by record, summed, and noised once."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fedq_common.privacy.randomness import noised
from fedq_common.tensors import Tensors
from fedq_protos.privacy import MAX_LOSS, ScoreNoise
from fedq_protos.reports import EvaluateOutcome
from fedq_worker.trainer.pytorch.dp_sgd.per_record import PerRecordModel
from fedq_worker.trainer.pytorch.replica import Replica


def noised_scores(
    replica: Replica,
    records: PerRecordModel,
    batches: Iterable[Tensors],
    privacy: ScoreNoise,
    expected: float,
) -> EvaluateOutcome:
    """The means are left unclamped, so that a mean of several has no bias."""

    def measure(output: Any, record: Tensors) -> Tensor:
        loss = records.objective.loss(output, record).reshape(()).double() / MAX_LOSS
        hits = records.objective.hits(output, record) if privacy.accuracy else None
        accuracy = torch.zeros_like(loss) if hits is None else hits.double().nanmean()
        return torch.stack([loss.nan_to_num(1), accuracy.nan_to_num(0)]).clamp(0, 1)

    replica.enter_eval_mode()
    sums = torch.zeros(2, dtype=torch.float64, device=replica.device)
    for batch in batches:
        for measures in records.measures(batch, measure):
            sums += measures.sum(0)
    loss, accuracy = (noised(sums, privacy.noise) / expected).tolist()
    deviation = privacy.noise / expected
    return EvaluateOutcome(
        loss=MAX_LOSS * loss,
        loss_deviation=MAX_LOSS * deviation,
        accuracy=accuracy if privacy.accuracy else None,
        accuracy_deviation=deviation if privacy.accuracy else 0,
    )
