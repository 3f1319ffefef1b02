"""Whether a loss treats a record alone as it does in a batch, on one output of the model."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from fedq._planning.rehearsal.model_copy import agree
from fedq_common.data.columns import TARGET, rows_in
from fedq_common.tensors import Tensors
from fedq_worker.trainer.pytorch.replica import Replica

_MAX_CLASSES = 1024
_MAX_SCORES = 2**24


class LossByRecord:
    def __init__(self, replica: Replica, output: Any, by_row: list[bool], tolerance: float) -> None:
        """`by_row` says of each tensor in `output` whether its first axis runs over the records."""
        self._replica, self._tolerance = replica, tolerance
        self._leaves, self._structure = tree_flatten(output)
        tensors = [place for place, each in enumerate(self._leaves) if isinstance(each, Tensor)]
        self._cut = [place for place, is_cut in zip(tensors, by_row, strict=True) if is_cut]
        self._has_only_rows = all(by_row)

    def compares_rows(self, batch: Tensors) -> bool:
        if not self._cut or self._is_random(batch):
            return False
        if self._has_only_rows:
            whole, rows = self._loss(batch, slice(None))[0].item(), rows_in(batch)
            total = sum(self._loss(batch, slice(row, row + 1))[0].item() for row in range(rows))
            if not any(agree(whole, total / n, self._tolerance / 10) for n in (1, rows)):
                return True
        return self._weighs_rows_unequally(batch)

    def weighs_some_class(self, batch: Tensors) -> bool:
        """A few rows show only a few classes, and any one may have a weight of its own."""
        if not self._cut or batch[TARGET].is_floating_point() or self._is_random(batch):
            return False
        return any(map(self._weighs_rows_unequally, self._with_every_class(batch)))

    def _is_random(self, batch: Tensors) -> bool:
        """It would then draw other numbers for a record alone."""
        first, second = (self._loss(batch, slice(None), seed)[0].item() for seed in (0, 1))
        return first != second

    def _with_every_class(self, batch: Tensors) -> Iterator[Tensors]:
        labels, scores = batch[TARGET], self._leaves[self._cut[0]]
        rows = len(labels)
        if scores.ndim < 2:
            return
        is_class_last = scores.shape[:-1] == labels.shape
        classes = min(max(2, scores.shape[-1 if is_class_last else 1]), _MAX_CLASSES)
        # Each batch shares a class with the next, so that all weights are compared.
        for first in range(0, classes - 1, rows - 1)[: _MAX_SCORES // scores.numel() + 1]:
            each = (torch.arange(first, first + rows) % classes).to(labels)
            yield batch | {TARGET: each.repeat_interleave(labels[0].numel()).view(labels.shape)}

    def _weighs_rows_unequally(self, batch: Tensors) -> bool:
        """By gradients, since a new model's losses are all alike and any mean of them agrees."""
        with suppress(Exception):  # The loss may not take these labels, or have no gradient.
            rows = range(rows_in(batch))
            alone = torch.cat([self._gradient(batch, slice(row, row + 1)) for row in rows])
            counted = alone.isfinite().all(1)
            whole, alone = self._gradient(batch, slice(None))[counted], alone[counted]
            scale = (whole * alone).sum() / alone.square().sum()
            return bool((whole - scale * alone).norm() > self._tolerance * whole.norm())
        return False

    @torch.enable_grad()
    def _gradient(self, batch: Tensors, part: slice) -> Tensor:
        """With respect to the output, a row for each record."""
        loss, given = self._loss(batch, part)
        gradients = torch.autograd.grad(loss, given, materialize_grads=True)
        return torch.cat([each.reshape(len(each), -1).double() for each in gradients], 1)

    def _loss(self, batch: Tensors, part: slice, seed: int = 0) -> tuple[Tensor, list[Tensor]]:
        """Also the rows of the output from which it was computed."""
        leaves, given = list(self._leaves), []
        for place in self._cut:
            rows = leaves[place][part].detach()
            if rows.is_floating_point():
                given.append(rows.requires_grad_())
            leaves[place] = rows.clone()
        self._replica.seed(seed)
        its_batch = {name: each[part].clone() for name, each in batch.items()}
        output = tree_unflatten(leaves, self._structure)
        return self._replica.objective.loss(output, its_batch), given
