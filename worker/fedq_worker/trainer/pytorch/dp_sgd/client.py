"""One client's round under DP-SGD. Its strategy and optimizer see only noised gradients."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np
import structlog
import torch

from fedq_common.data.batches import examples_in
from fedq_common.data.columns import TOKENS, input_columns
from fedq_common.data.partitions import Rows
from fedq_common.data.text import MADE_UP_LENGTH
from fedq_common.errors import users_traceback
from fedq_common.privacy.accounting import sampling_rate
from fedq_common.privacy.randomness import poisson_sample
from fedq_common.strategies.base import Strategy
from fedq_common.tensors import Tensors, slices
from fedq_common.training.losses import Objective
from fedq_protos.privacy import ScoreNoise, StepNoise
from fedq_protos.reports import EvaluateOutcome
from fedq_protos.shards import Shard
from fedq_protos.tasks import Assignment, Train
from fedq_worker.trainer.privacy.redaction import Refused
from fedq_worker.trainer.pytorch.client import ClientContext, LocalClient
from fedq_worker.trainer.pytorch.dp_sgd.gradients import NoisedGradients, piece_size
from fedq_worker.trainer.pytorch.dp_sgd.per_record import PerRecordModel
from fedq_worker.trainer.pytorch.dp_sgd.scores import noised_scores
from fedq_worker.trainer.pytorch.feeds import Feed, pick
from fedq_worker.trainer.pytorch.lanes import Lane
from fedq_worker.trainer.pytorch.replica import Replica
from fedq_worker.trainer.pytorch.stepper import Stepper, StepRule

log = structlog.get_logger()


def require_working_model(replica: Replica, feed: Feed, pulse: Callable[[], None]) -> None:
    """Under a limit a failing record is left out, so a model that fails on all would get noise.

    Made-up records tell the two apart. Only their shapes come from the data.
    """
    errors = []
    replica.enter_train_mode()
    for value in (1, 0):
        try:
            record = _made_up_record(feed, value)
            list(PerRecordModel(replica, pulse, tolerant=False).gradients(record))
            return
        except Exception as error:
            errors.append(error)
    log.warning("the model fails on made-up records", error=users_traceback(errors[0]))
    raise Refused(
        "the model or its loss fails here even on made-up records, so it would "
        "learn from noise alone; the worker's log says how"
    )


def _made_up_record(feed: Feed, value: int) -> Tensors:
    (first,) = _read(feed, [np.zeros(1, np.intp)])
    inputs = input_columns(first)
    if feed.joins_rows:  # Its length is the record's own.
        first = {
            k: v.new_empty(1, MADE_UP_LENGTH)
            if v.ndim == 2 and (TOKENS in first or k in inputs)
            else v
            for k, v in first.items()
        }
    return {k: torch.full_like(v, value if k in inputs else 0) for k, v in first.items()}


def _secret_seed() -> int:
    """Under a known seed, one record's presence would shift every other's dropout and crop."""
    return secrets.randbits(63)


def _cut(rows: Rows, size: int) -> list[Rows]:
    return [rows[part] for part in slices(len(rows), size)]


def _read(feed: Feed, pieces: list[Rows]) -> Iterator[Tensors]:
    if pieces:
        yield from (pick(*each) for each in feed.batches([(_secret_seed(), p) for p in pieces]))


class DpSgdStepper(Stepper):
    def __init__(
        self,
        replica: Replica,
        rule: StepRule,
        pulse: Callable[[], None],
        *,
        tolerant: bool,
        made_up: Tensors | None = None,
    ) -> None:
        """With `made_up`, the model runs on that in each step, and keeps what this changes.

        So spectral norm or a count of steps moves on, as no real record may make it.
        """
        super().__init__(replica, rule, fused=False)
        self._made_up = made_up
        self._gradients = NoisedGradients(replica, pulse, tolerant=tolerant)

    def noised_step(self, batch: Iterable[Tensors], expected: float, privacy: StepNoise) -> None:
        self._before_batch()
        self._seed(_secret_seed())
        mean = self._gradients.noised_mean(
            batch, expected=expected, max_grad_norm=privacy.max_grad_norm, noise=privacy.noise
        )
        if self._made_up:
            with torch.no_grad():
                self.replica.loss({name: each.clone() for name, each in self._made_up.items()})
        for name, parameter in self.replica.parameters.items():
            parameter.grad = mean[name] if parameter.requires_grad else None
        self._take_gradients()
        self._after_batch()


def score_with_noise(
    context: ClientContext,
    replica: Replica,
    objective: Objective,
    shard: Shard,
    privacy: ScoreNoise,
    pulse: Callable[[], None],
    rate: float = 1,
) -> EvaluateOutcome:
    rows = np.arange(shard.rows) if rate == 1 else poisson_sample(shard.rows, rate)
    feed = context.feed(shard)
    batches = _read(feed, _cut(rows, piece_size(replica.device, feed)))
    records = PerRecordModel(replica, pulse, tolerant=context.is_limited, objective=objective)
    replica.seed(_secret_seed())
    return noised_scores(replica, records, batches, privacy, expected=rate * shard.rows)


class DpSgdClient(LocalClient):
    def __init__(
        self,
        context: ClientContext,
        work: Train,
        strategy: Strategy,
        assignment: Assignment,
        lane: Lane,
        pulse: Callable[[], None],
    ) -> None:
        super().__init__(context, work, strategy, assignment, lane, pulse)
        assert work.privacy
        self._privacy = work.privacy
        self._rate = sampling_rate(assignment.batch_size, assignment.shard.rows)
        self._has_stepped = False

    def upload(self) -> Tensors:
        update = super().upload()
        if noise := self._privacy.loss_noise:
            # On a sample of its own: the steps' samples are secret, and must not be used twice.
            scored = score_with_noise(
                self._context,
                self._replica,
                self._replica.objective,
                self._assignment.shard,
                ScoreNoise(noise=noise, accuracy=False),
                self._pulse,
                rate=min(1, self.steps * self._rate),
            )
            self.loss_sum += scored.loss * examples_in(self._assignment)
            self.loss_deviation = scored.loss_deviation * examples_in(self._assignment)
        return update

    def _stepper(self, rule: StepRule) -> Stepper:
        if self._has_stepped:
            raise Refused(
                f"the strategy {self._work.strategy.name} goes over the data twice in a round, "
                "but only once is accounted for"
            )
        self._has_stepped = True
        context, made_up = self._context, None
        if context.updates_itself:
            made_up = _made_up_record(context.feed(self._assignment.shard), 1)
        return DpSgdStepper(
            self._replica, rule, self._pulse, tolerant=context.is_limited, made_up=made_up
        )

    def _step_through(self, stepper: Stepper) -> None:
        assert isinstance(stepper, DpSgdStepper)
        shard = self._assignment.shard
        feed = self._context.feed(shard)
        size = piece_size(self._replica.device, feed)
        batches = [_cut(poisson_sample(shard.rows, self._rate), size) for _ in range(self.steps)]
        pieces = _read(feed, [rows for batch in batches for rows in batch])
        for batch in batches:
            stepper.noised_step(islice(pieces, len(batch)), self._rate * shard.rows, self._privacy)
            self._pulse()
