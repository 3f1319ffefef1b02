"""A Flower NumPyClient as a client. It is made anew for each task, and Flower is never imported."""

import time
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NoReturn

import numpy as np
import torch

from fedq_common import code
from fedq_common.errors import InvalidInput
from fedq_common.files import blob_of
from fedq_common.models import seed_globals
from fedq_common.seeds import derive_seed
from fedq_common.strategies import strategy_named
from fedq_common.tensors import (
    DTYPES,
    Tensors,
    dtype_name,
    load_tensors,
    prefixed,
    save_tensors,
    under,
)
from fedq_common.training.figures import number, numbers_in, recordable
from fedq_common.updates.pairwise_sum import is_averaged
from fedq_common.updates.uploads import encoded
from fedq_protos.forms import RecipeForm
from fedq_protos.names import Blob
from fedq_protos.reports import ClientOutcome, EvaluateOutcome, Outcome, TrainOutcome, Upload
from fedq_protos.shards import FlowerData
from fedq_protos.tasks import UPDATE_UPLOAD, Task, Train, state_upload
from fedq_worker.trainer_protocol import Setup

_MAX_EXAMPLES = 2**40


class _Session:
    """One task of one client."""

    def __init__(self, task: Task, setup: Setup, pulse: Callable[[], None]) -> None:
        self.task, self._setup, self._pulse = task, setup, pulse
        (shard,), form, own = task.work.shards(), task.blueprint.form, task.blueprint.own
        assert isinstance(shard.source, FlowerData)
        assert isinstance(form, RecipeForm)
        self.id, self.weights = shard.source.client, self.load(task.weights)
        self._config = {"server_round": task.round} | (own.args if own else {})
        torch.set_num_threads(task.threads)
        seed = derive_seed(task.seed, task.kind, self.id, task.round)
        seed_globals(seed)
        torch.manual_seed(seed)  # It may use a GPU of its own accord.
        made = code.load(form.factory)(self.id, **form.args)
        self._client = getattr(made, "numpy_client", made)  # As `to_client()` has wrapped it.
        if not callable(getattr(self._client, "fit", None)):
            raise InvalidInput(
                f"{form.factory.name} returned a {type(made).__name__}, not a NumPyClient"
            )

    def load(self, blob: Blob | None) -> Tensors:
        return load_tensors(self._setup.path(blob)) if blob else {}

    def save(self, tensors: Tensors, upload: str) -> Upload:
        save_tensors(tensors, path := self._setup.outbox / upload)
        return Upload(id=upload, blob=blob_of(path))

    def first_weights(self) -> Tensors:
        if not (weights := _tensors(self._client.get_parameters({}), "get_parameters")):
            raise InvalidInput("the client's get_parameters gave no arrays; give model.weights")
        return weights

    def call(self, method: str, weights: Tensors) -> tuple[Any, int, dict[str, float]]:
        """Both `fit` and `evaluate` return a result, a number of examples and metrics."""
        arrays = [weights[str(place)].numpy().copy() for place in range(len(weights))]
        self._pulse()
        returned, source = (
            getattr(self._client, method)(arrays, dict(self._config)),
            f"the client's {method}",
        )
        self._pulse()
        if not (
            isinstance(returned, tuple | list)
            and len(returned) == 3
            and isinstance(returned[2], Mapping)
        ):
            raise InvalidInput(
                f"{source} must return its result, its number of examples and a dict"
            )
        result, examples, metrics = returned
        if not (isinstance(examples, Integral) and 0 <= int(examples) <= _MAX_EXAMPLES):
            raise InvalidInput(f"{source} gave {examples!r:.40} as its number of examples")
        # Flower lets a client send text too. The history is for numbers.
        numbers = {key: each for key, each in metrics.items() if not isinstance(each, str | bytes)}
        return result, int(examples), recordable(numbers_in(numbers, source), source)

    @property
    def can_evaluate(self) -> bool:
        return hasattr(self._client, "evaluate")


def _tensors(arrays: Any, method: str) -> Tensors:
    tensors = {}
    for place, array in enumerate(arrays):
        array = np.asarray(array)
        is_number = array.dtype.kind in "biufc"
        if not is_number or (tensor := torch.from_numpy(array.copy())).dtype not in DTYPES.values():
            raise InvalidInput(f"array {place} from the client's {method} holds {array.dtype}")
        tensors[str(place)] = tensor
    return tensors


class _Client:
    """What a strategy's local half is handed."""

    steps = optimizer_steps = 1

    def __init__(self, session: _Session, state: Tensors, shared: Tensors) -> None:
        self._session, self.id, self.state, self.shared = session, session.id, state, shared
        self.start = {k: each for k, each in session.weights.items() if is_averaged(each.dtype)}
        self.optimizer: dict[str, Any] = {}
        self.now, self.examples, self.numbers = session.weights, 0, dict[str, float]()

    @property
    def weights(self) -> Tensors:
        return {name: self.now[name] for name in self.start}

    @property
    def change(self) -> Tensors:
        return {name: self.now[name] - first for name, first in self.start.items()}

    def train(self, anchors: Tensors | None = None) -> None:
        if anchors:
            self.sum_gradients()
        arrays, self.examples, self.numbers = self._session.call("fit", self.now)
        trained = _tensors(arrays, "fit")
        if len(trained) != len(self.now):
            raise InvalidInput(
                f"the client's fit was given {len(self.now)} arrays, and returned {len(trained)}"
            )
        for name, before in self.now.items():
            after = trained[name]
            loses_fractions = not is_averaged(before.dtype) and not after.equal(
                after.to(before.dtype).to(after.dtype)
            )
            if after.shape != before.shape or loses_fractions:
                was, now = (f"{dtype_name(t.dtype)} {tuple(t.shape)}" for t in (before, after))
                raise InvalidInput(
                    f"the client's fit was given array {name} as {was}, and returned {now}"
                )
        self.now = {name: trained[name].to(before.dtype) for name, before in self.now.items()}

    def sum_gradients(self, *, train: bool = False, anchors: Tensors | None = None) -> NoReturn:
        raise InvalidInput(
            "the strategy has a part in each step, but a Flower client owns its loop"
        )


def _train(session: _Session) -> TrainOutcome:
    task, started = session.task, time.perf_counter()
    work = task.work
    assert isinstance(work, Train)
    (given,), strategy = work.clients, strategy_named(work.strategy, task.blueprint.strategy)
    kept = session.load(given.state)
    client = _Client(session, under("strategy", kept), session.load(work.shared))
    residual = under("residual", kept)
    update = encoded(
        strategy.local_update(client), strategy, work.compression, client.start, residual
    )
    update |= {name: each for name, each in client.now.items() if name not in client.start}
    state = prefixed("strategy", client.state) | prefixed("residual", residual)
    done = ClientOutcome(
        client=client.id,
        examples=client.examples,
        loss_sum=0,
        numbers=client.numbers,
        state=session.save(state, state_upload(given.position)) if state or given.state else None,
    )
    upload = session.save(update, UPDATE_UPLOAD) if client.examples else None
    return TrainOutcome(clients=[done], update=upload, seconds=time.perf_counter() - started)


def _evaluate(session: _Session) -> EvaluateOutcome:
    loss, examples, numbers = (
        session.call("evaluate", session.weights) if session.can_evaluate else (0, 0, {})
    )
    numbers.pop("loss", None)  # The one that it returns first is the loss.
    own_loss = float(number("loss", loss, "the client's evaluate"))
    return EvaluateOutcome(loss=own_loss, accuracy=None, numbers=numbers, examples=examples)


def _initialize(session: _Session) -> TrainOutcome:
    return TrainOutcome(
        clients=[], update=session.save(session.first_weights(), UPDATE_UPLOAD), seconds=0
    )


HANDLERS: dict[str, Callable[[_Session], Outcome]] = {
    "train": _train,
    "evaluate": _evaluate,
    "flower_parameters": _initialize,
}


def perform(task: Task, setup: Setup, pulse: Callable[[], None]) -> Outcome:
    if task.kind not in HANDLERS or task.uses_dp:
        raise InvalidInput("a Flower client can only be trained and scored, and without noise")
    return HANDLERS[task.kind](_Session(task, setup, pulse))
