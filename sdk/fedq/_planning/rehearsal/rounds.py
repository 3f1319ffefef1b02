"""A client's steps, its kept state and its upload, then the merge and the server's step."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedq._planning.rehearsal.examples import Pace, repeated
from fedq._planning.rehearsal.model_copy import MAX_LR, ModelCopy, listed
from fedq_common.errors import InvalidInput, one_line, user_error, users_traceback
from fedq_common.models import shapes_of
from fedq_common.strategies import BUILT_IN, strategy_named, takes_the_mean
from fedq_common.tensors import (
    Spec,
    TensorFile,
    Tensors,
    load_tensors,
    mismatches,
    save_tensors,
    under,
)
from fedq_common.training.own_steps import OwnObjective
from fedq_common.updates.transforms import transforms_of
from fedq_coordinator.aggregation.checks import CheckedUpdate
from fedq_coordinator.aggregation.merge import Merge
from fedq_coordinator.aggregation.server_round import ServerRound
from fedq_protos.job import Job
from fedq_protos.names import Blob
from fedq_protos.privacy import StepNoise
from fedq_protos.reports import ClientOutcome
from fedq_protos.shards import Shard, Uploaded
from fedq_protos.tasks import Assignment, Named, Train
from fedq_worker.trainer.privacy.redaction import Refused
from fedq_worker.trainer.pytorch.feeds import Feed, Resident
from fedq_worker.trainer.pytorch.group import client_class
from fedq_worker.trainer.pytorch.lanes import Lane
from fedq_worker.trainer.pytorch.streams import Streams

_NO_BLOB = Blob(sha256="0" * 64, size=0)
_MAX_CLIENTS = 64
_LONG_RUN = 1000
_ADVICE = {
    "does not require grad": "no trainable parameter leads to the loss",
    "through the graph a second time": "detach what the model keeps from one batch to the next",
}


class _Context:
    """The workers' `ClientContext`, held in memory."""

    is_limited = False

    def __init__(
        self, copy: ModelCopy, personal: Collection[str], examples: Tensors, updates_itself: bool
    ) -> None:
        self.seed, self.round, self.updates_itself = 0, 1, updates_itself
        self.personal = {name: each for name, each in copy.start.items() if name in personal}
        self.weights = {name: each for name, each in copy.start.items() if name not in personal}
        self.shared: Tensors = {}
        self.kept: Tensors = {}
        self.feed: Callable[[Shard], Feed] = lambda _: Resident(examples, Streams())

    def for_client(self, state: Blob | None) -> tuple[Tensors, Tensors]:
        return self.kept, self.weights | self.personal | under("personal", self.kept)


class Rounds:
    """One client's, on the copy. Each starts from the first weights, with the state so far."""

    def __init__(
        self, copy: ModelCopy, job: Job, personal: Collection[str], client: str, scratch: Path
    ) -> None:
        self._copy, self._job, self._personal, self._client = copy, job, personal, client
        self._file = scratch / "tensors"
        # Somebody else's strategy may need tensors that the copy of a large model does not train.
        is_tried = copy.is_whole or job.strategy.name in BUILT_IN
        self._named = job.strategy if is_tried else Named(name="fed_avg_w")
        self._strategy = strategy_named(self._named)

    def run(
        self, batch: Tensors, pace: Pace, real: Pace, *, merges: bool, updates_itself: bool
    ) -> None:
        """Errors speak of the sizes in `real`, for which `pace` stands."""
        context = _Context(self._copy, self._personal, repeated(batch, pace.rows), updates_itself)
        server_state: Tensors = {}
        for number in (1, 2) if merges else (1,):
            context.round = min(number, self._job.rounds)
            update = self._train(context, pace, real.sizes())
            if not (merges and all(each.isfinite().all() for each in self._parameters.values())):
                return
            with self._blaming(lambda: f"the strategy {self._named.name} fails"):
                server_state = self._merge(context, update, number, server_state)
            pace, real = (each._replace(last_rows=0, steps=1) for each in (pace, real))

    def upload(self, batch: Tensors, pace: Pace) -> Tensors:
        context = _Context(self._copy, self._personal, repeated(batch, pace.rows), False)
        return self._train(context, pace, pace.sizes())

    @property
    def _parameters(self) -> Tensors:
        return self._copy.replica.parameters

    def _train(self, context: _Context, pace: Pace, sizes: list[int]) -> Tensors:
        copy, work = self._copy, self._work(pace)
        lane, finite = Lane(0, copy.replica, Streams(), "eager"), list[bool]()

        def after_step() -> None:
            values = [*self._parameters.values(), *(each.loss_sum for each in lane.steppers)]
            finite.append(all(each.isfinite().all() for each in values))

        copy.reset()
        shapes = shapes_of(copy.model)
        kind, pulse = (
            client_class(work, copy.replica),
            (lambda: None) if work.privacy else after_step,
        )
        client = kind(context, work, self._strategy, work.clients[0], lane, pulse)
        with self._blaming(lambda: self._failure(sizes, len(finite), bool(lane.steppers))):
            try:
                update = client.upload()
            finally:  # It is the cause, if a step has failed on it.
                _require_same_shapes(shapes, shapes_of(copy.model))
            context.kept = self._sent(client.state_to_keep())
            update = self._sent(update)
        if finite[:2] == [True, False] and sizes[1:2] == [1] != sizes[:1]:
            raise InvalidInput(
                f"{self._failure(sizes, 1, True)}: the loss or a gradient is NaN or infinite"
            )
        return update

    def _work(self, pace: Pace) -> Train:
        job = self._job
        lr, *group_lrs = (min(rate, MAX_LR) for rate in job.rates(1))
        assignment = Assignment(
            client=self._client,
            position=0,
            shard=Shard(source=Uploaded(blob=_NO_BLOB), rows=pace.rows),
            batch_size=pace.batch_size,
            first_step=pace.first_step,
            steps=pace.steps,
            state=None,
            optimizer_steps_in_all=_LONG_RUN,
        )
        return Train(
            clients=[assignment],
            strategy=self._named,
            optimizer=job.train.named_optimizer,
            lr=lr,
            group_lrs=group_lrs,
            options=job.train.step_options,
            shuffle=False,
            keep_optimizer_state=job.keeps_optimizer_state,
            compression=job.resolved_compression,
            privacy=StepNoise(noise=1, max_grad_norm=1) if job.protects == "record" else None,
        )

    def _merge(self, context: _Context, update: Tensors, number: int, kept: Tensors) -> Tensors:
        strategy, job = self._strategy, self._job
        start = {name: each for name, each in context.weights.items() if name in self._parameters}
        specs = _specs(context.weights) | strategy.further_specs(_specs(start))
        for transform in reversed(transforms_of(strategy, job.resolved_compression)):
            update = transform.decode(update, start.items(), specs)
        for problem in mismatches(specs, _specs(update)).values():
            raise ValueError(f"in its upload, {problem}")
        save_tensors(update, self._file)
        file, done = TensorFile(self._file), [ClientOutcome(client="0", examples=1, loss_sum=0)]
        count = min(job.clients_per_round, 2 if takes_the_mean(strategy) else _MAX_CLIENTS)
        checked = [CheckedUpdate(place, [], done, file, {}, 0, 0) for place in range(count)]
        buffers = context.weights.keys() - start
        merged = Merge(strategy, checked, buffers).whole()
        server = ServerRound(
            job, number, kept, context.shared, lambda: self._sent(start), lambda: 1.0
        )
        stepped = strategy.server_update(server, {k: merged[k] for k in merged.keys() - buffers})
        found = {k: Spec(start.get(k, v).dtype, tuple(v.shape)) for k, v in stepped.items()}
        for problem in mismatches(_specs(start), found).values():
            raise ValueError(f"in its new weights, {problem}")
        context.shared = self._sent(server.shared)
        return self._sent(server.state_to_keep())

    def _sent(self, tensors: Tensors) -> Tensors:
        save_tensors(tensors, self._file)
        return load_tensors(self._file)

    def _failure(self, sizes: list[int], steps_done: int, has_begun: bool) -> str:
        if self._job.protects == "record":
            return "training fails under DP-SGD, which runs each record alone, as a batch of one"
        if fit := self._job.train.fit:
            return f"{fit} fails on {len(sizes)} batches of up to {sizes[0]}"
        if not has_begun or steps_done >= len(sizes):
            return f"the strategy {self._named.name} fails"
        size = sizes[steps_done]
        if size < sizes[0]:
            return (
                f"training fails on the short last batch of client {self._client}, which holds "
                f"{size} of the {sizes[0]} examples that train.batch_size asks for"
            )
        return f"training fails on {'a later' if steps_done else 'the first'} batch of {size}"

    @contextmanager
    def _blaming(self, what: Callable[[], str]) -> Iterator[None]:
        try:
            yield
        except (_Resized, Refused):
            raise
        except Exception as error:
            advice = "".join(f"; {each}" for sign, each in _ADVICE.items() if sign in str(error))
            is_own = (
                isinstance(self._copy.replica.objective, OwnObjective) or ":" in self._named.name
            )
            raise explained(what(), error, advice, with_traceback=is_own) from error


def explained(
    what: str, error: Exception, advice: str = "", *, with_traceback: bool
) -> InvalidInput:
    if not with_traceback:
        return InvalidInput(f"{user_error(what, error)}{advice}")
    if isinstance(error, InvalidInput):
        return error
    return InvalidInput(f"{what}: {one_line(error)}{advice}\n\n{users_traceback(error).rstrip()}")


class _Resized(InvalidInput):
    pass


def _require_same_shapes(before: dict[str, Any], after: dict[str, Any]) -> None:
    if names := [name for name in before | after if before.get(name) != after.get(name)]:
        raise _Resized(
            f"training makes or resizes {listed(names)}, so the clients' values could not be "
            "averaged. Give it its final shape when the model is built, or register it with "
            "persistent=False to have it reset for each client"
        )


def _specs(tensors: Tensors) -> dict[str, Spec]:
    return {name: Spec.of(each) for name, each in tensors.items()}
