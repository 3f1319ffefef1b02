"""What a training step changes besides the weights, and what must become of that."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch

from fedq._planning.rehearsal.model_copy import ModelCopy, agree, listed
from fedq._planning.rehearsal.outside import OutsideState
from fedq_common.errors import InvalidInput
from fedq_common.tensors import Tensors
from fedq_worker.trainer.pytorch.frozen import checksums


class Effects(NamedTuple):
    loss: float
    # The tensors of the state dict that were written to, with their new checksums.
    saved: dict[str, int]
    # All else that changed, with its new value if it was replaced.
    unsaved: dict[str, object]
    # Those of the unsaved that are one number, even in a tensor.
    numbers: dict[str, float]


def effects_of(copy: ModelCopy, batch: Tensors) -> Effects:
    before, snapshot = _checksums(copy), copy.replica.snapshot()
    loss = copy.backward(batch)
    after = _checksums(copy)
    unsaved = dict.fromkeys(snapshot.written()) | {c.name: c.after for c in snapshot.changes()}
    unsaved = {name: value for name, value in unsaved.items() if name not in after}
    held = {each.name: each.live for each in snapshot.tensors}
    values = {name: held.get(name) if each is None else each for name, each in unsaved.items()}
    return Effects(
        loss,
        {k: v for k, v in after.items() if v != before.get(k) and k not in copy.parts.aliases},
        unsaved,
        {name: each for name, value in values.items() if (each := _number(value)) is not None},
    )


def _number(value: object) -> float | None:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    return value if isinstance(value, int | float) else None


def _checksums(copy: ModelCopy) -> dict[str, int]:
    state = copy.model.state_dict()
    return dict(zip(state, checksums(state).tolist(), strict=True))


class ModelState:
    """Found by steps on two batches, `first` and `second`, which differ."""

    def __init__(self, copy: ModelCopy, first: Tensors, second: Tensors) -> None:
        self._copy, self._first, self._second = copy, first, second
        self._begin()
        self.effects = effects_of(copy, first)
        self._is_repeatable = self._check_repeatable()
        self.changing_frozen = sorted(self.effects.saved.keys() & copy.parts.frozen)
        self.leftovers = self._leftovers()
        self.counters = self._counters()

    def _begin(self) -> None:
        self._copy.reset()
        with torch.no_grad():  # As after some steps, or an average of the weights would not move.
            for parameter in self._copy.parts.parameters.values():
                parameter.mul_(0.98).add_(1e-4)

    def _check_repeatable(self) -> bool:
        self._begin()
        if agree(self._copy.backward(self._first), self.effects.loss):
            return True
        outside = OutsideState(self._copy.replica)
        self._copy.backward(self._second)
        if names := outside.changed():
            raise InvalidInput(
                f"each training step changes {listed(names)}, which cannot be reset and would "
                "pass from one client to the next; keep it in a plain attribute of the model, "
                "or in a buffer"
            )
        return False

    def _results_after(self, batch: Tensors | None, *, with_saved: bool) -> list[float]:
        """The loss in eval and in train mode and the gradient, after a step on this batch."""
        copy = self._copy
        self._begin()
        if batch:
            live = copy.model.state_dict()
            before = {name: live[name].clone() for name in self.effects.saved if not with_saved}
            copy.backward(batch)
            live = copy.model.state_dict()
            for name, value in before.items():
                live[name].copy_(value)
        results = [math.nan] * 3
        with suppress(Exception), torch.no_grad():  # The scoring shows whether a failure matters.
            copy.model.eval()
            results[0] = copy.loss(self._second).item()
        with suppress(Exception):
            copy.model.train()
            results[1:] = copy.backward(self._second), copy.gradient_norm()
        return results

    def _leftovers(self) -> dict[str, object]:
        """The unsaved state, if it has any effect on a later batch."""
        unsaved = self.effects.unsaved
        if not (unsaved and self._is_repeatable):
            return {}
        self._require_saved_flags()
        fresh, later = (self._results_after(each, with_saved=False) for each in (None, self._first))
        return {} if all(map(agree, fresh, later)) else unsaved

    def _counters(self) -> set[str]:
        """A count may first matter after a thousand steps, as at the end of a warm-up."""
        if not (self.effects.numbers and self._is_repeatable):
            return set()
        self._begin()
        first, again = (effects_of(self._copy, self._first).numbers for _ in range(2))
        return {name for name in first.keys() & again if not agree(first[name], again[name], 0)}

    def _require_saved_flags(self) -> None:
        """Were only the flag reset, each round would set up anew what earlier ones have learnt."""
        if not self.effects.saved:
            return
        self._begin()
        self._copy.backward(self._first)
        later = effects_of(self._copy, self._second)
        flags = self.effects.unsaved.keys() - later.unsaved
        if flags and (once := self.effects.saved.keys() - later.saved):
            self._copy.replica.forget_unsaved()
            self._copy.replica.enter_train_mode()
            if again := once & effects_of(self._copy, self._second).saved.keys():
                raise InvalidInput(
                    f"the model sets {listed(again)} from its first batch and notes that in "
                    f"{listed(flags)}, which is not saved, so every round would set it again; "
                    "keep the note in a buffer"
                )

    def must_be_reset(self) -> bool:
        """Whether there is more to reset than plain numbers, as every release of fedq does."""
        if any(not isinstance(each, int | float) for each in self.leftovers.values()):
            return True
        self._copy.reset()
        frozen = self._copy.parts.frozen
        before = frozen and checksums(frozen).tolist()
        self._copy.model.eval()
        return bool(self.changing_frozen or (frozen and checksums(frozen).tolist() != before))

    def from_records(self) -> set[str]:
        """The saved tensors whose new values depend on the batch."""
        if not (ours := self.effects.saved):
            return set()
        self._begin()
        theirs = effects_of(self._copy, self._second).saved
        return {name for name in ours | theirs if ours.get(name) != theirs.get(name)}

    def remembers_records(self) -> bool:
        if not (self._is_repeatable and (self.effects.saved or self.effects.unsaved)):
            return False
        first, second = (
            self._results_after(b, with_saved=True) for b in (self._first, self._second)
        )
        return not all(map(agree, first, second))

    def warnings(self) -> Iterator[str]:
        if not self._is_repeatable:
            yield (
                "two equal training steps gave different losses, so this job will not give the "
                "same bits twice; draw random numbers with torch, random or np.random"
            )
        if names := self.leftovers.keys() | self.counters:
            yield (
                f"training changes {listed(names)}, which is not in the state dict, so each "
                "client starts every round with it as it was built; keep it in a persistent "
                "buffer of the model to have it carried over and averaged"
            )
