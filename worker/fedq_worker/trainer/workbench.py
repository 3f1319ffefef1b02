"""The models and data that a trainer holds on its device, by hash and within a limit."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import structlog
import torch
from cachetools import LRUCache

from fedq_common.casting import cast
from fedq_common.columns import call_for
from fedq_common.forms.loading import load_model
from fedq_common.models import materialise
from fedq_common.objectives import objective
from fedq_common.tensors import Tensors, load_tensors, under
from fedq_protos.names import Blob
from fedq_protos.shards import AtSite, Shard
from fedq_protos.tasks import Task, Train
from fedq_worker.orders import Setup
from fedq_worker.trainer.devices import free_bytes
from fedq_worker.trainer.feeds import Feed, Streamed, pick
from fedq_worker.trainer.graphs import stepper_for
from fedq_worker.trainer.library import Library
from fedq_worker.trainer.private.coercion import cast_regardless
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
        self.library = Library(setup)
        self._setup = setup
        self._device = device
        self._held: LRUCache[tuple[Hashable, ...], tuple[Any, int]] = LRUCache(
            setup.cache_bytes, getsizeof=lambda entry: entry[1]
        )

    def clear(self) -> None:
        self._held.clear()

    def close_site_data(self, run: str) -> None:
        """The run's next task reads the site's files as they are then."""
        self.library.close_site_data(run)
        for key in [key for key in self._held if key[0] == run]:
            del self._held[key]

    def is_limited(self, task: Task, shard: Shard) -> bool:
        source, datasets = shard.source, self._setup.datasets
        return (
            bool(datasets[source.dataset].privacy_limit)
            if isinstance(source, AtSite)
            else task.is_limited
        )

    def tensors(self, blob: Blob | None) -> Tensors:
        return load_tensors(self._setup.path(blob), self._device) if blob else {}

    def feed(self, task: Task, shard: Shard) -> Feed:
        blueprint, is_limited = task.blueprint, self.is_limited(task, shard)

        def load() -> tuple[Feed, int | None]:
            casting = partial(
                cast_regardless if is_limited else cast,
                casting=blueprint.casting,
                loss=blueprint.loss,
            )
            streamed = Streamed(self.library.portion(task, shard), casting, self._device)
            # Half is left for the model and its activations.
            held = streamed.held(min(self._setup.cache_bytes, free_bytes(self._device) // 2))
            log.info("data loaded" if held else "data streamed", rows=shard.rows)
            return (held, held.nbytes) if held else (streamed, None)

        # A site's files may change between runs, where a blob never does.
        run = task.run if isinstance(shard.source, AtSite) else None
        how = blueprint.model_dump_json(include={"casting", "loss"})
        return self._cached((run, shard.model_dump_json(), how, is_limited), load)

    def model(self, task: Task, shard: Shard) -> Model:
        blueprint = task.blueprint

        def build() -> tuple[Model, int]:
            def run_once() -> None:
                (first,) = self.feed(task, shard).batches([(0, np.zeros(2, np.intp))])
                args, kwargs = call_for(pick(*first), blueprint.casting.call)
                module(*args, **kwargs)

            module = load_model(blueprint.form, self._setup.path, task.seed).to(self._device)
            materialise(module, run_once)
            scoring = objective(blueprint.loss, blueprint.output)
            replica = Replica(module, scoring, self._device, blueprint.casting.call)
            replica.load_frozen(self.tensors(blueprint.frozen))
            log.info("model built", form=blueprint.form.kind)
            return Model(replica), replica.nbytes

        return self._cached((blueprint.model_dump_json(), task.seed), build)

    def _cached(
        self, key: tuple[Hashable, ...], make: Callable[[], tuple[Value, int | None]]
    ) -> Value:
        """`make` gives the value and its size, or no size if it is not worth keeping."""
        value: Value
        value, size = self._held.get(key) or make()
        if size is not None and size <= self._held.maxsize:
            self._held[key] = value, size
        return value


class Setting:
    """What all the clients of one task have in common, on the device."""

    def __init__(self, bench: Workbench, task: Task, shard: Shard) -> None:
        self._bench = bench
        self.seed = task.seed
        self.is_limited = bench.is_limited(task, shard)
        self.feed = partial(bench.feed, task)
        self.model = bench.model(task, shard)
        self.weights = bench.tensors(task.weights)
        self.personal = bench.tensors(task.blueprint.personal)
        self.shared = bench.tensors(task.work.shared if isinstance(task.work, Train) else None)

    def load_client(self, state: Blob | None) -> Tensors:
        """Put the weights and the client's own layers in the replica. Returns all it has kept."""
        kept = self._bench.tensors(state)
        self.model.replica.load(
            self.weights | (under("personal", kept) if state else self.personal)
        )
        return kept
