"""Whether DP-SGD, which runs each record alone, would descend the loss that the user wrote."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fedq._planning.rehearsal.examples import repeated
from fedq._planning.rehearsal.loss_by_record import LossByRecord
from fedq._planning.rehearsal.model_copy import ModelCopy, listed
from fedq._planning.rehearsal.state import ModelState
from fedq_common.data.columns import TARGET, input_columns, rows_in
from fedq_common.errors import InvalidInput
from fedq_common.tensors import Tensors
from fedq_worker.trainer.pytorch.dp_sgd.gradients import NoisedGradients

_ALONE = "with privacy each record is run alone"
_NO_CLIPPING = 1e30
_RANDOM_NEIGHBOURS = 6
_DRAWS = {"bernoulli": 1.0} | dict.fromkeys(
    ["exponential", "normal", "rand", "rand_like", "randn", "randn_like", "uniform"], 0.75
)


def updates_itself(state: ModelState) -> bool:
    """Whether workers must run the model on a made-up record in each step, to move its state on."""
    from_records = state.from_records()
    moves = bool(state.effects.saved.keys() - from_records or state.leftovers)
    if state.remembers_records() or (from_records and moves):
        raise InvalidInput(
            f"the model cannot be made private: it keeps something of each batch in "
            f"{listed(from_records or state.effects.unsaved)}, which no noise would protect"
        )
    return moves or (not from_records and bool(state.counters))


class _ConstantDraws(TorchDispatchMode):
    """One seed is not enough: packing or routing moves a record to another part of the mask."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        value = _DRAWS.get(func.overloadpacket.__name__.rstrip("_"))
        return result if value is None else result.fill_(value)


class ByRecord:
    def __init__(self, copy: ModelCopy, loss: str, *, trains: bool) -> None:
        self._copy, self._loss, self._trains = copy, loss, trains
        dtypes = (each.dtype for each in copy.parts.parameters.values() if each.is_floating_point())
        self._tolerance = max([1e-3, *(16 * torch.finfo(dtype).eps for dtype in set(dtypes))])

    def check(self, batches: Iterable[Tensors]) -> list[str]:
        """On the first of these that the loss can tell anything from. Returns warnings."""
        batch = next(filter(None, map(self._usable, batches)), None)
        if batch is None:
            return []
        ours = _tensors(self._output(batch))
        by_row = self._by_row(batch, ours)
        if self._mixes_rows(batch, ours, by_row):
            raise InvalidInput(
                "the model cannot be made private: its output for one record depends on the "
                f"other records of the batch, but {_ALONE}"
            )
        modes = [True, False] if self._trains else []
        training = next((each for each in modes if self._is_steady(batch, each)), None)
        differing = None if training is None else self._differing(batch, training)
        loss = LossByRecord(self._copy.replica, self._output(batch), by_row, self._tolerance)
        if differing != [] and loss.compares_rows(batch):
            raise self._loss_refusal()
        if differing:
            raise InvalidInput(
                f"the model cannot be made private: {_ALONE}, and the gradient of "
                f"{listed(differing)} is then not that of the batch. That is so for a term that "
                "is computed over the whole batch, such as one that balances experts; compute it "
                "for each record, or leave it out"
            )
        if not loss.weighs_some_class(batch):
            return []
        if batch[TARGET][0].numel() == 1:
            raise self._loss_refusal()
        return [
            f"{_ALONE}, so what the loss {self._loss} divides by, such as a sum of class weights "
            "or the number of labels that count, is that of each record and not of the batch"
        ]

    def _loss_refusal(self) -> InvalidInput:
        return InvalidInput(
            f"the loss {self._loss} cannot be made private: {_ALONE}, and the batch's loss "
            "is not the mean of its records' own. That is so for a loss that compares "
            "records, or that divides by a sum over the batch, as class weights do; compute "
            'it for each record (reduction="none") and return the mean'
        )

    def _begin(self, training: bool) -> None:
        self._copy.reset()
        if not training:
            self._copy.replica.enter_eval_mode()

    def _loss_of(self, batch: Tensors, training: bool, seed: int = 0) -> float:
        self._begin(training)
        with torch.set_grad_enabled(training):
            return self._copy.loss(batch, seed=seed).item()

    def _usable(self, batch: Tensors) -> Tensors | None:
        """Without records that have no loss at all, as those with an ignored label."""
        with suppress(Exception):
            if loss := self._loss_of(batch, self._trains):
                rows = range(rows_in(batch))
                alone = [self._loss_of(repeated(batch, 1, row), self._trains) for row in rows]
                kept = [row for row in rows if math.isfinite(alone[row])]
                kept = kept if len(kept) > 1 else list(rows)
                return {k: v[kept] for k, v in batch.items()} if math.isfinite(loss) else None
        return None

    def _is_steady(self, batch: Tensors, training: bool) -> bool:
        """Dropout would draw other masks for a record alone."""
        self._begin(training)
        self._copy.replica.seed(0)
        before = torch.get_rng_state()
        first = self._loss_of(batch, training)
        return before.equal(torch.get_rng_state()) and first == self._loss_of(batch, training, 1)

    def _output(self, batch: Tensors) -> Any:
        self._begin(self._trains)
        self._copy.replica.seed(0)
        with torch.set_grad_enabled(self._trains), _ConstantDraws():  # type: ignore[no-untyped-call]
            output = self._copy.replica.output({k: each.clone() for k, each in batch.items()})
        return tree_map_only(Tensor, Tensor.detach, output)

    def _by_row(self, batch: Tensors, ours: list[Tensor]) -> list[bool]:
        """For each tensor of the output, whether its first axis runs over the records."""
        rows = rows_in(batch)
        more = _tensors(self._output(repeated(batch, rows + 1)))
        pairs = zip(ours, more, strict=True)
        return [(a.shape[:1], b.shape[:1]) == ((rows,), (rows + 1,)) for a, b in pairs]

    def _mixes_rows(self, batch: Tensors, ours: list[Tensor], by_row: list[bool]) -> bool:
        again = _tensors(self._output(batch))
        for other in _with_other_neighbours(batch):
            try:
                theirs = _tensors(self._output(other))
            except Exception:  # A model may take only some values.
                continue
            if any(
                is_by_row and a.equal(b) and a.shape == c.shape and not self._is_close(a[0], c[0])
                for is_by_row, a, b, c in zip(by_row, ours, again, theirs, strict=True)
            ):
                return True
        return False

    def _differing(self, batch: Tensors, training: bool) -> list[str]:
        """The parameters whose gradient is neither the mean nor the sum of the records' own."""
        replica, rows = self._copy.replica, rows_in(batch)
        self._begin(training)
        mean = NoisedGradients(replica, lambda: None, tolerant=False).noised_mean(
            [batch], expected=rows, max_grad_norm=_NO_CLIPPING, noise=0
        )
        self._begin(training)
        self._copy.backward(batch)
        whole = {
            name: torch.zeros_like(each) if each.grad is None else each.grad.to_dense()
            for name, each in replica.parameters.items()
        }
        floor = math.hypot(*(each.float().norm().item() for each in whole.values())) / 100
        by_scale = (
            [name for name in whole if not self._is_close(whole[name], scale * mean[name], floor)]
            for scale in (1, rows)
        )
        return min(by_scale, key=len)

    def _is_close(self, expected: Tensor, found: Tensor, floor: float = 0) -> bool:
        gap = (expected.double() - found.double()).norm()
        return not gap > self._tolerance * (expected.double().norm() + floor) + 1e-7


def _tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def _with_other_neighbours(batch: Tensors) -> Iterator[Tensors]:
    """The first row among copies of itself, rows of the opposite sign, and large random rows."""
    inputs = {name: batch[name] for name in input_columns(batch)}
    yield batch | {name: each[[0] * len(each)] for name, each in inputs.items()}
    floats = {name: each for name, each in inputs.items() if each.is_floating_point()}
    yield batch | {name: torch.cat([each[:1], -4 * each[1:]]) for name, each in floats.items()}
    generator = torch.Generator().manual_seed(0)
    for _ in range(_RANDOM_NEIGHBOURS if floats else 0):
        others = {name: each.clone() for name, each in floats.items()}
        for each in others.values():
            each[1:].normal_(std=8, generator=generator)
        yield batch | others
