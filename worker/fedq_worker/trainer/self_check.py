"""What a GPU must show before it is trusted: small made-up tasks, along the path of real ones.

| Tier  | Earned when                                                    |
|-------|----------------------------------------------------------------|
| eager | a few kernels and plain training steps agree with the CPU's    |
| graph | captured steps give the very bytes of eager ones               |
| lanes | clients side by side give the very bytes of one after another  |
"""

import tempfile
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from fedq_common import code
from fedq_common.data.columns import INPUT, TARGET
from fedq_common.files import blob_of
from fedq_common.models import build_model
from fedq_common.tensors import Tensors, load_tensors, save_tensors
from fedq_protos.forms import RecipeForm
from fedq_protos.model_spec import InputSpec, ModelSpec
from fedq_protos.names import Blob
from fedq_protos.reports import TrainOutcome
from fedq_protos.shards import Shard, Uploaded
from fedq_protos.tasks import Assignment, Named, Task, Train
from fedq_worker.trainer import self_check_model
from fedq_worker.trainer.executor import Executor
from fedq_worker.trainer.pytorch.device_choice import versions
from fedq_worker.trainer.pytorch.devices import CPU, free_garbage, open_device
from fedq_worker.trainer.pytorch.streams import MAX_LANES
from fedq_worker.trainer_protocol import TIERS, Checking, Setup, Tier

_BATCH = 8
_ROWS = 2 * _BATCH + 3  # So that an eager step follows the replayed ones.
_SGD = Named(name="sgd", args={"momentum": 0.9})
# With the usual epsilon, Adam would magnify the rounding of a gradient near zero.
_OPTIMIZERS = (_SGD, Named(name="adam", args={"eps": 1e-3}))
_RATES = (0.01, 0.003)
# Of the distance that training covers. Rounding gives far less, and a wrong kernel far more.
_TOLERANCE = 0.01


class Mismatch(Exception):
    pass


def earn_tier(setup: Setup, device: torch.device, announce: Callable[[Checking], None]) -> Tier:
    """Raises unless the device earns `setup.tier`. A new process should then try for less."""
    stages = {"eager": _check_eager, "graph": _check_graph, "lanes": _check_lanes}
    known = versions()
    for tier in TIERS[: 1 if setup.is_proven else 1 + TIERS.index(setup.tier)]:
        announce(Checking(tier=tier, device=str(device), versions=known))
        open_device(device)
        with tempfile.TemporaryDirectory(dir=setup.scratch) as folder:
            stages[tier](_Trials(Path(folder), setup.lanes or MAX_LANES), device)
        free_garbage(device)
    return setup.tier


class _Result(NamedTuple):
    update: Blob
    losses: list[float]


class _Trials:
    """Made-up blobs in a folder of their own, and an executor on each device to train on them."""

    def __init__(self, folder: Path, lanes: int) -> None:
        self.lanes = lanes
        self._setup = Setup(
            device="", lanes=lanes, cache_bytes=2**30, scratch=str(folder), log_level=""
        )
        self._setup.blobs.mkdir()
        self._executors: dict[torch.device, Executor] = {}
        self._factory = code.identify(f"{self_check_model.__name__}:build")
        self.start = dict(build_model(self._factory, {"dropout": 0}, seed=0).state_dict())
        self._weights = self._blob(self.start)
        examples = {
            INPUT: torch.randn(_ROWS, *self_check_model.INPUT_SHAPE),
            TARGET: torch.randint(self_check_model.CLASSES, [_ROWS]),
        }
        self._shard = Shard(source=Uploaded(blob=self._blob(examples)), rows=_ROWS)

    def _blob(self, tensors: Tensors) -> Blob:
        save_tensors(tensors, draft := self._setup.incoming)
        draft.rename(self._setup.path(blob := blob_of(draft)))
        return blob

    def train(
        self,
        device: torch.device,
        tier: Tier,
        optimizer: Named,
        lr: float,
        *,
        clients: int = 1,
        dropout: float = 0.2,
    ) -> _Result:
        if device not in self._executors:
            self._executors[device] = Executor(self._setup, device, pulse=lambda: None)
        work = Train(
            clients=[self._assignment(position) for position in range(clients)],
            strategy=Named(name="fed_avg_w"),
            optimizer=optimizer,
            lr=lr,
            shuffle=True,
            keep_optimizer_state=False,
        )
        done = self._executors[device].perform(self._task(work, dropout), tier)
        assert isinstance(done, TrainOutcome)
        assert done.update
        if done.lanes != {"eager": 0, "graph": 1, "lanes": self.lanes}[tier]:
            raise Mismatch("the step of a simple model could not be captured")
        return _Result(done.update.blob, [each.loss_sum for each in done.clients])

    def last_change(self) -> Tensors:
        """Of each weight, in the task before."""
        (file,) = self._setup.outbox.iterdir()
        ends = load_tensors(file)
        floats = (name for name, each in self.start.items() if each.is_floating_point())
        return {name: ends[name] - self.start[name] for name in floats}

    def _assignment(self, position: int) -> Assignment:
        return Assignment(
            client=str(position),
            position=position,
            shard=self._shard,
            batch_size=_BATCH,
            first_step=0,
            steps=4,
            state=None,
        )

    def _task(self, work: Train, dropout: float) -> Task:
        shape = [self_check_model.CLASSES]
        blueprint = ModelSpec(
            form=RecipeForm(factory=self._factory, args={"dropout": dropout}),
            frozen=None,
            loss="cross_entropy",
            casting=InputSpec(inputs={INPUT: "float32"}, floats="float32", output_shape=shape),
        )
        return Task(
            id="self-check",
            inbox="self-check",
            run="self-check",
            round=1,
            stall_timeout=1,
            seed=0,
            threads=1,
            blueprint=blueprint,
            weights=self._weights,
            work=work,
        )


def _check_eager(trials: _Trials, device: torch.device) -> None:
    column, row = torch.randn(4, 8, 1), torch.randn(4, 1, 8)
    outer = torch.bmm(column.to(device), row.to(device)).cpu()
    _require_close("a product of matrices", outer, column * row)
    for optimizer in _OPTIMIZERS:
        changes = []
        for each in (device, CPU):  # Without dropout, which each draws in its own way.
            trials.train(each, "eager", optimizer, _RATES[0], dropout=0)
            changes.append(trials.last_change())
        for name in changes[0]:
            _require_close(f"training with {optimizer.name}", *(each[name] for each in changes))


def _require_close(what: str, found: torch.Tensor, expected: torch.Tensor) -> None:
    error = ((found - expected).norm() / expected.norm()).item()
    if not error < _TOLERANCE:
        raise Mismatch(f"{what} differs from the CPU's by {error:.0%}")


def _check_graph(trials: _Trials, device: torch.device) -> None:
    cases = list(product(_OPTIMIZERS, _RATES))
    eager = [trials.train(device, "eager", *case) for case in cases]
    for case, expected in zip(cases, eager, strict=True):
        if trials.train(device, "graph", *case) != expected:
            raise Mismatch(f"captured steps of {case[0].name} differ from eager ones")


def _check_lanes(trials: _Trials, device: torch.device) -> None:
    def train(tier: Tier) -> _Result:
        return trials.train(device, tier, _SGD, _RATES[0], clients=2 * MAX_LANES)

    expected = train("graph")
    # Captures wait for the device, so only the second time do all the lanes overlap.
    if train("lanes") != expected or train("lanes") != expected:
        raise Mismatch("clients side by side end otherwise than one after another")
