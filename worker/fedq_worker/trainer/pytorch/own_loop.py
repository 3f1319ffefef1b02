"""One client's round under train.fit, where the user's function owns the loop."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fedq_common.errors import InvalidInput
from fedq_common.seeds import derive_seed
from fedq_common.tensors import Tensors
from fedq_common.training.figures import numbers_in
from fedq_common.training.own_steps import OwnLoop
from fedq_worker.trainer.privacy.redaction import Refused
from fedq_worker.trainer.pytorch.client import LocalClient
from fedq_worker.trainer.pytorch.feeds import pick
from fedq_worker.trainer.pytorch.stepper import Stepper, StepRule


class _Batches:
    """Like a DataLoader, it has a length and may be gone through again."""

    def __init__(self, count: int, one_pass: Callable[[int], Iterator[Any]]) -> None:
        self._count, self._one_pass, self._passes = count, one_pass, 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        self._passes += 1
        return self._one_pass(self._passes - 1)


class OwnLoopClient(LocalClient):
    def train(self, anchors: Tensors | None = None) -> None:
        if anchors:
            raise self._refusal()
        replica, loop = self._replica, self._replica.objective
        assert isinstance(loop, OwnLoop)

        def one_pass(number: int) -> Iterator[Any]:
            for examples, rows, seed in self._batches():
                replica.seed(derive_seed(seed, "pass", number) if number else seed)
                yield loop.batch_from(replica.laid_out(pick(examples, rows)))
                self._pulse()

        replica.enter_train_mode()
        replica.model.zero_grad()
        replica.other_uses.add("a loop of the user's")
        returned = loop.function(replica.model, _Batches(self.steps, one_pass), loop.context)
        if not isinstance(returned, Mapping | None):
            raise InvalidInput(
                f"{loop.name} must return a dict of numbers or None, "
                f"not a {type(returned).__name__}"
            )
        self._round_numbers = numbers_in(returned or {}, loop.name)

    def _stepper(self, rule: StepRule) -> Stepper:
        raise self._refusal()

    def _refusal(self) -> Refused:
        return Refused(
            f"the strategy {self._work.strategy.name} has a part in each step, but with train.fit "
            "the loop is not fedq's; use train.step"
        )
