"""The models and data that a trainer holds on its device, by hash and within a limit."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import structlog
import torch
from cachetools import LRUCache
from torch import Tensor

from fedq_common.code import Unavailable
from fedq_common.models import build_model, materialise
from fedq_common.objectives import cast, objective
from fedq_common.tensors import Tensors, load_tensors, under
from fedq_protos.names import Blob, Code
from fedq_protos.tasks import Casting, Shard, Task, Train
from fedq_worker.orders import Setup
from fedq_worker.trainer.graphs import stepper_for
from fedq_worker.trainer.replica import Replica
from fedq_worker.trainer.stepper import Stepper, StepRule

log = structlog.get_logger()

Value = TypeVar("Value")

# A strategy may alternate between two kinds of step, and each stepper holds an optimizer.
_STEPPERS_PER_MODEL = 2


class Model:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self._steppers: list[Stepper] = []

    def stepper(self, rule: StepRule) -> Stepper:
        for stepper in self._steppers:
            if stepper.rule == rule:
                return stepper
        self._steppers = [stepper_for(self.replica, rule), *self._steppers][:_STEPPERS_PER_MODEL]
        return self._steppers[0]


class Workbench:
    def __init__(self, setup: Setup, device: torch.device) -> None:
        self._setup = setup
        self._device = device
        self._held: LRUCache[Hashable, tuple[Any, int]] = LRUCache(
            setup.cache_bytes, getsizeof=lambda entry: entry[1]
        )

    def clear(self) -> None:
        self._held.clear()

    def tensors(self, blob: Blob | None) -> Tensors:
        return load_tensors(self._setup.blobs / blob.sha256, self._device) if blob else {}

    def examples(self, shard: Shard, casting: Casting) -> tuple[Tensor, Tensor]:
        def load() -> tuple[tuple[Tensor, Tensor], int]:
            # Cast on the host, where division rounds the same way whatever the device.
            stored = load_tensors(self._setup.blobs / shard.blob.sha256)
            x, y = cast(stored["x"], stored["y"], casting)
            log.info("data loaded", blob=shard.blob.sha256[:12], rows=shard.rows)
            return (x.to(self._device), y.to(self._device)), x.nbytes + y.nbytes

        return self._cached((shard.blob, casting), load)

    def model(self, task: Task, shard: Shard) -> Model:
        recipe = task.recipe
        for code in (recipe.factory, recipe.loss):
            if isinstance(code, Code) and code.name not in self._setup.allow:
                raise Unavailable(
                    f"this worker may not import {code.name}; start it with --allow {code.name}"
                )

        def build() -> tuple[Model, int]:
            module = build_model(recipe.factory, recipe.args, task.seed).to(self._device)
            materialise(module, lambda: self.examples(shard, recipe.casting)[0][:2])
            replica = Replica(module, objective(recipe.loss), self._device)
            replica.load_frozen(self.tensors(recipe.frozen))
            log.info("model built", factory=recipe.factory.name)
            return Model(replica), replica.nbytes

        return self._cached((recipe.model_dump_json(), task.seed), build)

    def _cached(self, key: Hashable, make: Callable[[], tuple[Value, int]]) -> Value:
        entry = self._held.get(key) or make()
        if entry[1] <= self._held.maxsize:
            self._held[key] = entry
        value: Value = entry[0]
        return value


class Setting:
    """What all the clients of one task have in common, on the device."""

    def __init__(self, bench: Workbench, task: Task, shard: Shard) -> None:
        self._bench, self._casting = bench, task.recipe.casting
        self.seed = task.seed
        self.model = bench.model(task, shard)
        self.weights = bench.tensors(task.weights)
        self.personal = bench.tensors(task.recipe.personal)
        self.shared = bench.tensors(task.work.shared if isinstance(task.work, Train) else None)

    def examples(self, shard: Shard) -> tuple[Tensor, Tensor]:
        return self._bench.examples(shard, self._casting)

    def load_client(self, state: Blob | None) -> Tensors:
        """Put the weights and the client's own layers in the replica. Returns all it has kept."""
        kept = self._bench.tensors(state)
        self.model.replica.load(
            self.weights | (under("personal", kept) if state else self.personal)
        )
        return kept
