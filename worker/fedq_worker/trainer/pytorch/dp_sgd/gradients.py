"""The gradient of DP-SGD (Abadi et al., CCS 2016): clip each record's, sum, and add noise."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fedq_common.data.columns import rows_in
from fedq_common.errors import one_line
from fedq_common.privacy.randomness import noised
from fedq_common.tensors import Tensors, slices
from fedq_common.updates.pairwise_sum import sum_dtype
from fedq_worker.trainer.pytorch.devices import free_bytes
from fedq_worker.trainer.pytorch.dp_sgd.layerwise import Gradients, Layerwise, Outer
from fedq_worker.trainer.pytorch.dp_sgd.per_record import PerRecordModel
from fedq_worker.trainer.pytorch.feeds import Feed
from fedq_worker.trainer.pytorch.replica import Replica

_CPU_BYTES = 2**28


def piece_size(device: torch.device, feed: Feed) -> int:
    """A CPU is fastest on pieces of a batch that stay in its cache, and a GPU on large ones."""
    if feed.joins_rows:  # Or one record's length could change the others' gradients.
        return 1
    return 128 if device.type == "cpu" else 2048


def records_at_once(replica: Replica) -> int:
    """Room for their gradients twice over, and as much again for their activations."""
    each = 4 * sum(parameter.nbytes for parameter in replica.parameters.values())
    room = free_bytes(replica.device) // 2
    return max(1, (min(room, _CPU_BYTES) if replica.device.type == "cpu" else room) // each)


class NoisedGradients:
    def __init__(self, replica: Replica, pulse: Callable[[], None], *, tolerant: bool) -> None:
        self._replica, self._pulse = replica, pulse
        self._records = PerRecordModel(replica, pulse, tolerant=tolerant)
        self._layerwise: Layerwise | None = Layerwise(replica)
        self._at_once = records_at_once(replica)

    def noised_mean(
        self, batch: Iterable[Tensors], *, expected: float, max_grad_norm: float, noise: float
    ) -> Tensors:
        """The batch comes in any number of pieces, and in none if it is empty."""
        parameters = self._replica.parameters
        sums = {
            name: torch.zeros(each.shape, dtype=sum_dtype(each.dtype), device=each.device)
            for name, each in parameters.items()
        }
        for piece in batch:
            for gradients in self._by_record(piece):
                _add_clipped(gradients, max_grad_norm, sums)
            self._pulse()
        return {
            name: (noised(total, noise * max_grad_norm) / expected).to(parameters[name].dtype)
            for name, total in sums.items()
        }

    def _by_record(self, piece: Tensors) -> Iterator[Gradients]:
        if self._layerwise and self._layerwise.suits(piece):
            try:
                found = self._layerwise.gradients(piece)
            except Exception as error:  # If the fault is the model's, it will show again below.
                self._replica.log.debug(
                    "no shortcut to the records' gradients", reason=one_line(error)
                )
                self._layerwise = None
            else:
                yield found
                return
        for part in slices(rows_in(piece), self._at_once):
            some = {name: column[part] for name, column in piece.items()}
            yield from map(Gradients, self._records.gradients(some))


@torch.no_grad()
def _add_clipped(gradients: Gradients, bound: float, sums: Tensors) -> None:
    norms = vector_norm(torch.stack([_norms(each) for each in gradients.values()]), dim=0)
    # A record whose gradient is not finite counts as zero, or it would show through any noise.
    finite = norms.isfinite()
    kept = slice(None) if finite.all() else finite
    scales = (bound / (norms[kept] + 1e-6)).clamp(max=1)
    for name, each in gradients.items():
        total = sums[name]
        scale = scales.to(total.dtype)
        if isinstance(each, Outer):
            left, right = (factor[kept].to(total.dtype) for factor in each)
            total.addmm_((left * scale[:, None]).T, right)
        else:
            rows, order = _as_rows(each[kept].to(total.dtype))
            laid_out = total.permute(order)
            laid_out += (scale @ rows).view(laid_out.shape)


def _norms(gradients: Tensor | Outer) -> Tensor:
    norms: Tensor
    if isinstance(gradients, Outer):
        # In float64, or one factor's norm could underflow while their product is large.
        left, right = (vector_norm(each, dim=1, dtype=torch.float64) for each in gradients)
        norms = left * right
    else:
        norms = vector_norm(_as_rows(gradients)[0], dim=1, dtype=sum_dtype(gradients.dtype))
    return norms.double()


def _as_rows(gradients: Tensor) -> tuple[Tensor, list[int]]:
    """A row for each record, with its axes in the order that spares a copy, and that order."""
    order = sorted(range(gradients.ndim - 1), key=lambda axis: -gradients.stride(axis + 1))
    laid_out = gradients.permute(0, *(axis + 1 for axis in order))
    return laid_out.reshape(len(gradients), gradients.shape[1:].numel()), order
