"""FedSCR (Wu, Yao and Wang, IEEE TPDS 2021): send only the filters and channels that moved.

Scores are relative to the largest, as in SecretFlow, where the paper's threshold is absolute.
"""

from torch import Tensor

from fedq_common.strategies.base import Client
from fedq_common.strategies.fed_avg_u import FedAvgU
from fedq_common.tensors import Tensors
from fedq_common.updates.compression import with_error_feedback
from fedq_protos.settings import BelowOne


class FedScr(FedAvgU):
    threshold: BelowOne = 0.0

    compresses = True

    def local_update(self, client: Client) -> Tensors:
        client.train()
        return with_error_feedback(self.prune, client.change, client.state)

    def prune(self, change: Tensor) -> Tensor:
        if change.ndim not in (2, 4):
            return change
        for axis in (0, 1):  # Filters, then the channels of what is left.
            others = [other for other in range(change.ndim) if other != axis]
            score = change.abs().float().sum(others, keepdim=True)
            change = change * (score / score.max() > self.threshold)
        return change
