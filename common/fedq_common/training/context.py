"""What the user's own step or loop is told of its round."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fedq_common.errors import InvalidInput
from fedq_common.tensors import DTYPES, Tensors
from fedq_protos.tasks import OWN_STATE_BYTES


class NotRepeatable(Exception):
    """A step that is tried out for a CUDA graph has asked for what a graph would freeze."""


class StateRefused(InvalidInput):
    """Its text depends on no record."""


class Context:
    """`ctx` in docs/own-training.md. It lasts for one client in one round, or for one scoring."""

    def __init__(
        self,
        *,
        round: int,
        client: str | None,
        device: torch.device,
        lr: float,
        args: dict[str, Any],
        start: Callable[[], Tensors],
        state: Tensors | None,
    ) -> None:
        """With None as its state, it may keep none."""
        self.device, self.args = device, deepcopy(args)
        self._round, self._client, self._lr = round, client, lr
        self._start, self._state = cache(start), state
        # The names of those that vary, as far as they have been asked for.
        self._asked: set[str] = set()
        self._is_on_trial = False

    def _ask(self, name: str) -> None:
        self._asked.add(name)
        if self._is_on_trial:
            raise NotRepeatable(name)

    @property
    def round(self) -> int:
        """Counted from 1."""
        self._ask("round")
        return self._round

    @property
    def client(self) -> str | None:
        self._ask("client")
        return self._client

    @property
    def lr(self) -> float:
        self._ask("lr")
        return self._lr

    @property
    def start(self) -> Tensors:
        """A copy of the state dict that the round began with."""
        self._ask("start")
        return self._start()

    @property
    def state(self) -> Tensors:
        """What is left in it is there in this client's next round."""
        self._ask("state")
        if self._state is None:
            raise StateRefused(
                "ctx.state is refused with privacy for each record, since no noise would protect it"
            )
        return self._state

    @state.setter
    def state(self, tensors: Tensors) -> None:
        kept, tensors = self.state, dict(tensors)
        kept.clear()
        kept.update(tensors)


def set_rate(context: Context, lr: float) -> None:
    context._lr = lr


@contextmanager
def on_trial(context: Context) -> Iterator[None]:
    """Nothing that varies can be read, so a trial step cannot change the client's state."""
    context._asked, context._is_on_trial = set(), True
    try:
        yield
    finally:
        context._is_on_trial = False


def asked_of(context: Context) -> set[str]:
    return context._asked


def state_left_in(context: Context) -> Tensors:
    state: dict[Any, Any] = context._state or {}
    for key, value in state.items():
        is_plain = isinstance(value, Tensor) and value.dtype in DTYPES.values()
        if not isinstance(key, str) or not is_plain or value.is_sparse:
            raise InvalidInput(
                f"ctx.state[{key!r:.80}] holds a {type(value).__name__}, which cannot be kept; "
                "its keys must be strings, and each value one dense tensor"
            )
    return {key: value.detach().to(context.device, copy=True) for key, value in state.items()}


def require_room(state: Tensors, model_bytes: int) -> None:
    if (size := sum(each.nbytes for each in state.values())) > (
        most := 4 * model_bytes + OWN_STATE_BYTES
    ):
        raise InvalidInput(
            f"ctx.state holds {size:,} bytes, and the limit for this model is {most:,}"
        )
