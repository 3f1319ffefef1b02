"""Sparse ternary compression (Sattler et al., IEEE TNNLS 2020), in both directions.

`sparsity` is the share dropped, as in SecretFlow, where the paper's p is the share kept.
"""

from torch import Tensor

from fedq_common.strategies.base import Client, Server, Strategy
from fedq_common.tensors import Tensors
from fedq_common.updates.compression import largest, with_error_feedback
from fedq_protos.settings import BelowOne


class FedStc(Strategy):
    sparsity: BelowOne = 0.0

    compresses = True

    def local_update(self, client: Client) -> Tensors:
        client.train()
        return with_error_feedback(self.ternarise, client.change, client.state)

    def server_update(self, server: Server, combined: Tensors) -> Tensors:
        change = with_error_feedback(self.ternarise, combined, server.state)
        return server.moved_by(change, send_change=True)

    def ternarise(self, change: Tensor) -> Tensor:
        count = max(1, change.numel() - round(self.sparsity * change.numel()))
        kept = largest(change, count)
        magnitude = change[kept].abs().double().mean().to(change.dtype)
        return magnitude * change.sgn() * kept
