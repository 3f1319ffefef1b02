"""From a round's checked updates to the file of its new weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from fedq_common.errors import RunFailed, users_traceback
from fedq_common.strategies import adopts_the_merge
from fedq_common.strategies.base import Strategy
from fedq_common.tensors import Spec, TensorFile, Tensors, memory_of, mismatches, peak
from fedq_common.updates.patches import make_patch
from fedq_coordinator.aggregation import central_dp
from fedq_coordinator.aggregation.aggregates import Aggregate
from fedq_coordinator.aggregation.server_round import ServerRound
from fedq_coordinator.state.store import StoredRun
from fedq_protos.names import Blob
from fedq_protos.tasks import Patch


def save_new_weights(
    run: StoredRun, strategy: Strategy, updates: Aggregate, server: ServerRound
) -> tuple[Blob, Patch | None]:
    step = _Step(run, strategy, updates)
    if adopts_the_merge(strategy) and run.plan.job.protects != "client":
        return run.blobs.add_pieces(step.merged_file()), None
    weights, patch = step.taken_by(server), None
    if server.change_to_send is not None:
        blob = run.blobs.save(make_patch(server.change_to_send, weights))
        patch = Patch(base=run.head.weights, blob=blob)
    return run.blobs.save(weights), patch


class _Step:
    def __init__(self, run: StoredRun, strategy: Strategy, updates: Aggregate) -> None:
        self._run, self._strategy, self._updates = run, strategy, updates
        self._old = TensorFile(run.blobs.path(run.head.weights))
        self._buffers = self._old.specs.keys() - run.plan.parameters
        self._failed = f"round {run.head.round + 1} failed"

    def merged_file(self) -> Iterator[memoryview]:
        """A piece at a time, so that the model is never in memory."""
        yield memoryview(self._old.header)
        with self._blaming_the_strategy():
            merge = self._updates.merged(self._run, self._strategy)
            for name, spec in self._old.specs.items():
                for _, merged in merge.slices(name):
                    yield memory_of(self._finite(name, merged.to(spec.dtype).contiguous()))

    def taken_by(self, server: ServerRound) -> Tensors:
        specs, parameters = self._old.specs, self._run.plan.parameters
        with self._blaming_the_strategy():
            if self._run.plan.job.protects == "client":
                sums = self._updates.clipped_sum(self._run, self._strategy)
                combined = central_dp.noised_mean(self._run, self._strategy, sums)
            else:
                combined = self._updates.merged(self._run, self._strategy).whole()
            buffers = {name: combined.pop(name) for name in self._buffers}
            stepped = self._strategy.server_update(server, combined)
            found = {k: Spec(specs.get(k, v).dtype, tuple(v.shape)) for k, v in stepped.items()}
        for problem in mismatches({name: specs[name] for name in parameters}, found).values():
            raise RunFailed(f"{self._failed}: in the strategy's new weights, {problem}")
        weights = stepped | buffers
        return {name: self._finite(name, weights[name].to(specs[name].dtype)) for name in weights}

    def _finite(self, name: str, values: Tensor) -> Tensor:
        if name not in self._buffers and not math.isfinite(peak(values)):
            raise RunFailed(f"{self._failed}: tensor {name!r} overflowed as it was merged")
        return values

    @contextmanager
    def _blaming_the_strategy(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RunFailed):
            raise
        except Exception as error:
            trace = users_traceback(error).rstrip()
            raise RunFailed(f"{self._failed} in the strategy:\n{trace}") from error
