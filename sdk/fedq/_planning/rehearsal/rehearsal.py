"""The rehearsal as a whole: which rounds to try, and when a failure counts."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import nn

from fedq._models.borrowing import borrowed, keeping_random_state
from fedq._models.choice import PackedModel
from fedq._models.round_trip import Unshippable, load_form
from fedq._planning.data import DataSummary, Sample, made_up_like
from fedq._planning.rehearsal.by_record import ByRecord, updates_itself
from fedq._planning.rehearsal.examples import Pace, pace_of, relabelled, repeated, training_paces
from fedq._planning.rehearsal.ignored import ignored_settings
from fedq._planning.rehearsal.model_copy import ModelCopy, listed
from fedq._planning.rehearsal.rounds import Rounds
from fedq._planning.rehearsal.state import ModelState
from fedq._planning.signature import ModelSignature
from fedq_common.data.casting import CLASS_AXES, cast
from fedq_common.errors import InvalidInput, user_error, users_code
from fedq_common.files import scratch_folder
from fedq_common.snapshots import Snapshot
from fedq_common.tensors import Tensors
from fedq_common.training.losses import Objective, objective
from fedq_protos.job import Job
from fedq_protos.names import Code
from fedq_worker.trainer.pytorch import inference

# A failure is confirmed at the real batch size only up to here, for the memory that it takes.
_MAX_BATCH_BYTES = 2**25


class Findings(NamedTuple):
    """The first three become fields of the `ModelSpec`."""

    changing_frozen: list[str] = []  # noqa: RUF012
    updates_itself: bool = False
    needs_model_state: bool = False
    warnings: tuple[str, ...] = ()

    def blueprint_fields(self) -> dict[str, object]:
        return {key: value for key, value in self._asdict().items() if key != "warnings"}

    def warn(self) -> None:
        for text in self.warnings:
            warnings.warn(text, stacklevel=3)


@dataclass(frozen=True)
class Rehearsal:
    """Raises InvalidInput for what would fail in round one. It spends no privacy budget."""

    original: nn.Module
    # None: on the original, lent for the purpose, as for a model that is a stored graph.
    packed: PackedModel | None
    summary: DataSummary
    signature: ModelSignature
    personal: set[str]
    loss: Code | str

    def run(self, job: Job) -> Findings:
        with self._copy(job) as copy:
            batch, pace = self._train(copy, job)
            self._score(copy, job, batch)
            if job.protects == "record":
                batch = next(filter(copy.takes, self._made_up()), batch)
            size = pace.sizes()[0]
            with users_code("training fails"):
                state = ModelState(copy, repeated(batch, size, 1), repeated(batch, size, 2))
                findings = self._findings(copy, job, state)
            if findings.updates_itself:  # Workers will then take another path.
                self._train(copy, job, updates_itself=True)
        ignored = ignored_settings(self.original, self.signature.example, self._objective(job))
        return findings._replace(warnings=(*findings.warnings, *ignored))

    def run_or_blame_form(self, job: Job) -> Findings:
        """Raises Unshippable if a graph fails where the module would not."""
        try:
            return self.run(job)
        except InvalidInput as error:
            if not (self.packed and self.packed.form.kind == "graph"):
                raise
            replace(self, packed=None).run(job)
            raise Unshippable(str(error)) from error

    def check_noised_scores(self, job: Job) -> None:
        with self._copy(job) as copy:
            remarks = ByRecord(copy, job.train.loss, trains=False).check(self._made_up())
        Findings(warnings=tuple(remarks)).warn()

    def _findings(self, copy: ModelCopy, job: Job, state: ModelState) -> Findings:
        remarks, moves, needs = list(state.warnings()), False, state.must_be_reset()
        if job.protects == "record":
            moves = updates_itself(state)
            remarks += ByRecord(copy, job.train.loss, trains=True).check(self._made_up())
            needs |= moves or _holds_a_tensor_twice(copy)
        if (
            job.privacy
            and not moves
            and (kept := state.effects.saved.keys() - copy.parts.parameters)
        ):
            remarks.append(f"with privacy, {listed(kept)} keeps its first value in the saved model")
        return Findings(state.changing_frozen, moves, needs, tuple(remarks))

    def _objective(self, job: Job) -> Objective:
        return objective(self.loss, job.model.output)

    @contextmanager
    def _copy(self, job: Job) -> Iterator[ModelCopy]:
        weights = self.original.state_dict()
        with ExitStack() as stack:
            stack.enter_context(keeping_random_state())
            stack.enter_context(torch.enable_grad())
            # They would be about calls that the user never made.
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            model = self.original
            if self.packed:
                model = load_form(*self.packed, job.seed, self.signature.example)
            # A factory may return the same layers each time.
            ours = {*self.original.modules(), *self.original.parameters()}
            if not ours.isdisjoint([*model.modules(), *model.parameters()]):
                model = stack.enter_context(borrowed(model))
            scoring = self._objective(job)
            # So may a loss be one module that outlasts this.
            stack.callback(Snapshot({"": scoring.rule}).restore)
            copy = ModelCopy(model, weights, scoring, self.signature.casting.call)
            yield stack.enter_context(closing(copy))

    def _batches(self, sample: Sample) -> list[Tensors]:
        """The sample itself, and then with other labels."""
        casting = self.signature.casting
        batch, classes = cast(sample.columns, casting, self.loss), 2
        if casting.output_shape and self.signature.has_accuracy and self.loss != "bce":
            axis = CLASS_AXES[self.loss] if isinstance(self.loss, str) else 0
            classes = casting.output_shape[axis]
        return [batch, *relabelled(batch, classes)]

    def _made_up(self) -> list[Tensors]:
        """Real records are never compared, so that a refusal says nothing of them."""
        plain, *varied = self._batches(made_up_like(self.summary.samples[0]))
        return [*varied, plain]

    def _train(
        self, copy: ModelCopy, job: Job, *, updates_itself: bool = False
    ) -> tuple[Tensors, Pace]:
        """Returns the rows and the pace with which the first client has succeeded."""
        batches, passed = self._batches(self.summary.samples[0]), list[tuple[Tensors, Pace]]()
        rows = {client: shard.rows for client, shard in self.summary.clients.items()}
        with scratch_folder("fedq-rehearsal-") as scratch:
            for client, real in training_paces(job, rows).items():
                rounds = Rounds(copy, job, self.personal, client, scratch)
                attempt = partial(
                    rounds.run, real=real, merges=not passed, updates_itself=updates_itself
                )
                passed.append(_confirmed(attempt, batches, real))
        return passed[0]

    def _score(self, copy: ModelCopy, job: Job, batch: Tensors) -> None:
        size = 1 if job.privacy and job.privacy.noises_metrics else max(job.train.batch_size)
        kinds = {
            (pace := pace_of(shard.rows, size, None, 1, 1)).smaller(): (split, pace)
            for split, shards in self.summary.held_out.items()
            for shard in shards
            if shard.rows
        }

        def attempt(split: str, real: Pace, batch: Tensors, pace: Pace) -> None:
            copy.reset()
            for rows, real_rows in zip(pace.sizes(), real.sizes(), strict=True):
                with _blaming(f"scoring fails on a batch of {real_rows} from the {split} data"):
                    inference.evaluate(copy.replica, [repeated(batch, rows)])

        for split, real in kinds.values():
            batches = [batch, *self._batches(self.summary.samples[0])[1:]]
            _confirmed(partial(attempt, split, real), batches, real)


def _confirmed(
    attempt: Callable[[Tensors, Pace], None], batches: list[Tensors], real: Pace
) -> tuple[Tensors, Pace]:
    """A few rows may fail where real batches would not, so one success of any kind is enough."""
    trials = [(batch, real.smaller()) for batch in batches]
    row_bytes = sum(column[0].nbytes for column in batches[0].values())
    if real != real.smaller() and real.batch_size * row_bytes <= _MAX_BATCH_BYTES:
        trials += [(batch, real) for batch in islice(batches, 2)]
    errors = []
    for trial in trials:
        try:
            attempt(*trial)
        except InvalidInput as error:
            errors.append(str(error))
        else:
            return trial
    raise InvalidInput(errors[len(batches) if len(errors) > len(batches) else 0])


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise user_error(what, error) from error


def _holds_a_tensor_twice(copy: ModelCopy) -> bool:
    """In one layer that has two names, or outside the layers. Older workers lose its gradient."""
    layers = [layer for _, layer in copy.model.named_modules(remove_duplicate=False)]
    trained = [layer for layer in layers if list(layer.parameters(recurse=False))]
    homes = {id(layer._parameters) for layer in layers}
    homes |= {id(vars(layer).get("_flat_weights")) for layer in layers}
    places = copy.replica.snapshot().places_of(copy.parts.parameters.values())
    return len(set(trained)) < len(trained) or any(id(holder) not in homes for holder, *_ in places)
