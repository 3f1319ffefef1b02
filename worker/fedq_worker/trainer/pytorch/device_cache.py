"""The models and data that a trainer holds on its device, by hash and within a limit."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Literal, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import structlog
import torch
from cachetools import LRUCache
from safetensors.torch import load_file

from fedq_common.data.casting import cast, cast_for_own_code
from fedq_common.data.columns import input_columns
from fedq_common.forms.loading import load_model
from fedq_common.models import converted, has_lazy_layers, materialise, parts_of
from fedq_common.tensors import Spec, Tensors, under
from fedq_common.training.choice import objectives_of
from fedq_protos.names import Blob
from fedq_protos.shards import AtSite, Shard, Uploaded
from fedq_protos.tasks import Evaluate, Predict, Task, Train
from fedq_worker.trainer.datasets import DatasetCache
from fedq_worker.trainer.privacy.coercion import cast_regardless, fitted_to
from fedq_worker.trainer.pytorch.client import OWN_STATE
from fedq_worker.trainer.pytorch.devices import free_bytes
from fedq_worker.trainer.pytorch.feeds import Feed, Streamed, pick
from fedq_worker.trainer.pytorch.lanes import Lanes
from fedq_worker.trainer.pytorch.replica import Replica
from fedq_worker.trainer.pytorch.streams import streams_of
from fedq_worker.trainer_protocol import Setup, Tier

log = structlog.get_logger()

Value = TypeVar("Value")

# Runs may take turns on a worker. The models of any more give back their lanes and graphs.
_MODELS_IN_TRAINING = 4
# Finding out how much memory is free takes about as long as loading a small client's data.
_BYTES_BETWEEN_LOOKS = 2**24


class DeviceCache:
    """Everything in it can be made again from a task's blobs, so clearing it costs only time."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        self.datasets = DatasetCache(setup)
        self.streams = streams_of(device)
        self._setup = setup
        self._device = device
        self._held: LRUCache[tuple[Hashable, ...], tuple[Any, int]] = LRUCache(
            setup.cache_bytes, getsizeof=lambda entry: entry[1]
        )
        self._in_use = WeakKeyDictionary[Lanes, None]()  # The one last used comes last.
        self._weights: Tensors = {}
        # A task's data must not push its own model out, or every task would capture anew.
        self._last_model: dict[tuple[Hashable, ...], Lanes] = {}
        self.tier: Tier = "eager"
        self._free_bytes, self._loaded_bytes = 0, math.inf

    def clear(self) -> None:
        self._held.clear()
        self._in_use.clear()
        self._last_model = {}
        self._weights = {}

    def close_site_data(self, run: str) -> None:
        """The run's next task reads the site's files as they are then."""
        self.datasets.close_site_data(run)
        for key in [key for key in self._held if key[0] == run]:
            del self._held[key]

    def is_limited(self, task: Task, shard: Shard) -> bool:
        if isinstance(shard.source, AtSite):
            return bool(self._setup.datasets[shard.source.dataset].privacy_limit)
        return task.is_limited

    def tensors(self, blob: Blob | None, *, into: Tensors | None = None) -> Tensors:
        """On the CPU, the memory of `into` is used again where it fits, which saves page faults."""
        mapped = load_file(self._setup.path(blob)) if blob else {}
        if not mapped or self._device.type != "cpu":
            return mapped and self.streams.send(mapped)
        # Copied, because kernels round differently on the unaligned memory of a mapped file.
        copies = {}
        for name, source in mapped.items():
            spare = into.pop(name, None) if into else None
            if spare is None or Spec.of(spare) != Spec.of(source):
                spare = torch.empty_like(source)
            copies[name] = spare.detach().copy_(source)
        return copies

    def weights(self, task: Task) -> Tensors:
        """Valid until the next task's are read."""
        spare, self._weights = self._weights, {}
        weights = self.tensors(task.weights, into=spare)
        if self._device.type == "cpu":
            self._weights = dict(weights)
        return weights

    def feeds(self, task: Task) -> Callable[[Shard], Feed]:
        how = task.blueprint.model_dump_json(
            include={"casting", "loss", "loss_options", "own", "collate", "tokenizer"}
        )
        how += _reader_of(task)
        self._loaded_bytes = math.inf

        def feed(shard: Shard) -> Feed:
            source, is_limited = shard.source, self.is_limited(task, shard)
            # A site's files may change between runs, where a blob never does.
            run = task.run if isinstance(source, AtSite) else None
            name = source.blob.sha256 if isinstance(source, Uploaded) else source.model_dump_json()
            load = partial(self._load_feed, task, shard, is_limited=is_limited)
            return self._cached((run, name, shard.rows, how, is_limited), load)

        return feed

    def _load_feed(self, task: Task, shard: Shard, *, is_limited: bool) -> tuple[Feed, int | None]:
        blueprint, reader = task.blueprint, _reader_of(task)

        def casting(stored: Tensors) -> Tensors:
            if reader == "own code":
                assert blueprint.own
                stored = fitted_to(blueprint.own.dtypes, stored) if is_limited else stored
                return cast_for_own_code(stored, blueprint.casting, blueprint.own)
            if reader == "model":
                stored = {name: stored[name] for name in input_columns(stored)}
            return (cast_regardless if is_limited else cast)(
                stored, blueprint.casting, blueprint.loss_for_labels
            )

        streamed = Streamed(
            self.datasets.shard_data(task, shard), casting, self._device, self.streams
        )
        if self._loaded_bytes > _BYTES_BETWEEN_LOOKS:
            self._free_bytes, self._loaded_bytes = free_bytes(self._device), 0
        # Half is left for the model and its activations.
        held = streamed.held(min(self._setup.cache_bytes, self._free_bytes // 2))
        self._loaded_bytes += held.nbytes if held else 0
        log.info("data loaded" if held else "data streamed", rows=shard.rows)
        return (held, held.nbytes) if held else (streamed, None)

    def model(self, task: Task, shard: Shard) -> Lanes:
        def build() -> tuple[Lanes, int]:
            first, tier = self.replica(task, shard), self.tier
            if not self._keeps(first) and tier != "eager":
                log.warning("training eagerly, which is slower: the model exceeds --cache-mb")
                tier = "eager"  # It would be captured anew for each task.
            log.info("model built", form=task.blueprint.form.kind)
            return Lanes(first, self.streams, tier, self._setup.lanes), first.nbytes

        key = task.blueprint.model_dump_json(), task.seed, self.tier
        if key not in self._last_model:
            self._last_model = {}
        model = self._last_model.get(key) or self._cached(key, build)
        if self._keeps(model.replica):
            self._last_model, self._held[key] = {key: model}, (model, model.replica.nbytes)
        self._in_use.pop(model, None)
        self._in_use[model] = None
        # A task with DP is never tried again at a lower tier, so it gets all the memory at once.
        for oldest in list(self._in_use)[: -1 if task.uses_dp else -_MODELS_IN_TRAINING]:
            del self._in_use[oldest]
            oldest.rest()
        return model

    def _keeps(self, replica: Replica) -> bool:
        return replica.nbytes <= self._setup.cache_bytes

    def replica(self, task: Task, shard: Shard) -> Replica:
        """A new one."""
        blueprint = task.blueprint

        def run_once() -> None:
            (first,) = self.feeds(task)(shard).batches([(0, np.zeros(2, np.intp))])
            objectives.plain.output(module, pick(*first), blueprint.casting.call)

        module = converted(load_model(blueprint.form, self._setup.path, task.seed), self._device)
        objectives = objectives_of(blueprint)
        if has_lazy_layers(module):
            materialise(module, run_once)
        replica = Replica(
            module,
            objectives,
            self._device,
            blueprint.casting.call,
            blueprint.arithmetic,
            lambda model: (
                parts_of(model)
                .with_fixed(blueprint.frozen_buffers)
                .with_changing(blueprint.changing_frozen)
            ),
        )
        replica.load_frozen(
            load_file(self._setup.path(blueprint.frozen)) if blueprint.frozen else {}
        )
        return replica

    def _cached(
        self, key: tuple[Hashable, ...], make: Callable[[], tuple[Value, int | None]]
    ) -> Value:
        """`make` gives the value and its size, or no size if it is not worth keeping."""
        value: Value
        value, size = self._held.get(key) or make()
        if size is not None and size <= self._held.maxsize:
            self._held[key] = value, size
        return value


def _reader_of(task: Task) -> Literal["loss", "own code", "model"]:
    """What takes the task's batches, and so decides their types."""
    own = task.blueprint.own
    if isinstance(task.work, Predict):
        return "model"
    if own and isinstance(task.work, Evaluate):
        return "loss" if own.evaluate == "loss" else "own code"
    return "own code" if own and own.trains and isinstance(task.work, Train) else "loss"


class TaskContext:
    """A task's `ClientContext`, on the device."""

    def __init__(self, cache: DeviceCache, task: Task, shard: Shard) -> None:
        self._cache = cache
        self.seed, self.round, self._uses_dp = task.seed, task.round, task.uses_dp
        self.strategy_version = task.blueprint.strategy
        self.updates_itself = task.blueprint.updates_itself
        self.is_limited = cache.is_limited(task, shard)
        self.streams = cache.streams
        self.feed = cache.feeds(task)
        self.model = cache.model(task, shard)
        self.new_replica = partial(cache.replica, task, shard)
        self.weights = cache.weights(task)
        self.personal = cache.tensors(task.blueprint.personal)
        self.shared = cache.tensors(task.work.blobs().get("shared"))
        self.model.replica.check(self.weights | self.personal)

    def for_client(self, state: Blob | None) -> tuple[Tensors, Tensors]:
        if not state:
            return {}, self.weights | self.personal
        kept = self._cache.tensors(state)
        first = self.weights | (under("personal", kept) if self.personal else {})
        if self.personal:
            self.model.replica.check(first)
        return kept, first

    def loaded_replica(self, state: Blob | None, client: str | None = None) -> Replica:
        replica, (kept, first) = self.model.replica, self.for_client(state)
        replica.load(first)
        own_state = None if self._uses_dp else under(OWN_STATE, kept)
        replica.set_context(first, round=self.round, client=client, lr=0, state=own_state)
        return replica
