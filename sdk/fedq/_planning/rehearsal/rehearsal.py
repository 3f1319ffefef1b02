"""The rehearsal as a whole: which rounds to try, and when a failure counts."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from fedq._models.borrowing import borrowed, keeping_random_state
from fedq._models.choice import PackedModel
from fedq._models.round_trip import Unshippable, load_form
from fedq._planning.data import DataSummary, Sample, made_up_like
from fedq._planning.rehearsal.by_record import ByRecord, updates_itself
from fedq._planning.rehearsal.examples import Pace, pace_of, relabelled, repeated, training_paces
from fedq._planning.rehearsal.ignored import ignored_settings
from fedq._planning.rehearsal.model_copy import ModelCopy, listed
from fedq._planning.rehearsal.rounds import Rounds, explained
from fedq._planning.rehearsal.state import ModelState
from fedq._planning.signature import ModelSignature
from fedq_common.data.casting import CLASS_AXES, cast, cast_for_own_code
from fedq_common.data.columns import rows_in
from fedq_common.errors import InvalidInput, user_error, users_code
from fedq_common.files import scratch_folder
from fedq_common.metrics.tally import Tally
from fedq_common.snapshots import Snapshot
from fedq_common.tensors import Tensors
from fedq_common.training.choice import objectives_of
from fedq_common.training.context import asked_of
from fedq_common.training.lightning import LightningStep
from fedq_common.training.own_steps import OwnLoop
from fedq_protos.job import Job
from fedq_protos.model_spec import ModelSpec, OwnCode
from fedq_protos.tasks import Named
from fedq_worker.trainer.pytorch import inference
from fedq_worker.trainer.pytorch.frozen import checksums

# A failure is confirmed at the real batch size only up to here, for the memory that it takes.
_MAX_BATCH_BYTES = 2**25


class Findings(NamedTuple):
    """All but the warnings become fields of the `ModelSpec`."""

    changing_frozen: list[str] = []  # noqa: RUF012
    updates_itself: bool = False
    needs_model_state: bool = False
    warnings: tuple[str, ...] = ()
    spans_the_run: bool = False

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
    blueprint: ModelSpec

    @property
    def _own_training(self) -> OwnCode | None:
        return own if (own := self.blueprint.own) and own.trains else None

    @property
    def _own_scoring(self) -> OwnCode | None:
        return own if (own := self.blueprint.own) and own.evaluate != "loss" else None

    def run(self, job: Job) -> Findings:
        with self._copy(job) as copy:
            frozen = _checksums(copy.parts.frozen)
            batch, pace = self._train(copy, job)
            now, training = _checksums(copy.parts.frozen), copy.replica.objective
            self._score(copy, job, batch)
            if isinstance(
                training, OwnLoop | LightningStep
            ):  # Neither is a step that stands alone.
                written = sorted(name for name in now if now[name] != frozen[name])
                spans = isinstance(training, LightningStep) and training.progress.length_was_asked
                findings = Findings(written, needs_model_state=True, spans_the_run=spans)
            else:
                findings = self._try_steps(copy, job, batch, pace)
        objective = objectives_of(self.blueprint).training
        ignored = ignored_settings(self.original, self.signature.example, objective, job)
        return findings._replace(warnings=(*findings.warnings, *ignored))

    def _try_steps(self, copy: ModelCopy, job: Job, batch: Tensors, pace: Pace) -> Findings:
        if job.protects == "record":
            batch = next(filter(copy.takes, self._made_up(self._own_training)), batch)
        size = pace.sizes()[0]
        with users_code("training fails"):
            state = ModelState(copy, repeated(batch, size, 1), repeated(batch, size, 2))
            findings = self._findings(copy, job, state)
            copy.reset()
            if (
                job.privacy
                and self._own_training
                and (numbers := copy.replica.loss_and_numbers(batch)[1])
            ):
                remark = f"with privacy, {listed(numbers)} has no noise and so is not recorded"
                findings = findings._replace(warnings=(*findings.warnings, remark))
        if findings.updates_itself:  # Workers will then take another path.
            self._train(copy, job, updates_itself=True)
        return findings

    def run_or_blame_form(self, job: Job) -> Findings:
        """Raises Unshippable if a graph fails where the module would not."""
        on_original = replace(self, packed=None)
        is_graph = bool(self.packed and self.packed.form.kind == "graph")
        try:
            findings = self.run(job)
        except InvalidInput as error:
            if not is_graph:
                raise
            on_original.run(job)
            raise Unshippable(str(error).partition("\n\n")[0]) from error
        if is_graph and self._own_training:
            batch = self._batches(self.summary.samples[0], self._own_training)[0]
            ours, theirs = (each.trained_on(job, batch) for each in (on_original, self))
            if not all(theirs[k].allclose(v, 1e-4, 1e-7, equal_nan=True) for k, v in ours.items()):
                raise Unshippable("your own code trains a graph otherwise than the module")
        return findings

    def trained_on(
        self, job: Job, batch: Tensors, watch: Callable[..., None] | None = None
    ) -> Tensors:
        """What a client would change in two steps on these rows, with no noise or compression.

        `watch` is told the arguments of each call of the model.
        """
        plain = {"privacy": None, "compression": None, "strategy": Named(name="fed_avg_u")}
        with self._copy(job) as copy, scratch_folder("fedq-rehearsal-") as scratch:
            copy.replica.seed(0)
            rounds = Rounds(copy, job.model_copy(update=plain), (), self._first_client, scratch)
            with watching_calls(copy.model, watch) if watch else nullcontext():
                return rounds.upload(batch, Pace(rows_in(batch), 0, 2))

    @contextmanager
    def scoring_trial(
        self, job: Job
    ) -> Iterator[tuple[Callable[..., Any], Callable[[], set[str]]]]:
        """A function that runs the user's scoring once, and one for what it has read of ctx."""
        batch = self._batches(self.summary.samples[0], self._own_scoring)[0]

        def run(*, gradients: bool = False) -> Any:
            copy.reset()
            copy.replica.enter_eval_mode()
            with torch.set_grad_enabled(gradients), blaming_own_code("scoring fails"):
                return copy.replica.output(repeated(batch, rows_in(batch)), copy.replica.scoring)

        with self._copy(job) as copy:
            yield run, lambda: asked_of(copy.context) if copy.context else set()

    def check_noised_scores(self, job: Job) -> None:
        plain = self.blueprint.model_copy(update={"own": None})
        with replace(self, blueprint=plain)._copy(job) as copy:
            remarks = ByRecord(copy, job.train.loss.name, trains=False).check(self._made_up(None))
        Findings(warnings=tuple(remarks)).warn()

    def _findings(self, copy: ModelCopy, job: Job, state: ModelState) -> Findings:
        remarks, moves, needs = list(state.warnings()), False, state.must_be_reset()
        if job.protects == "record":
            moves = updates_itself(state)
            remarks += ByRecord(copy, job.train.step or job.train.loss.name, trains=True).check(
                self._made_up(self._own_training)
            )
            needs |= moves or _holds_a_tensor_twice(copy)
        if (
            job.privacy
            and not moves
            and (kept := state.effects.saved.keys() - copy.parts.parameters)
        ):
            remarks.append(f"with privacy, {listed(kept)} keeps its first value in the saved model")
        return Findings(state.changing_frozen, moves, needs, tuple(remarks))

    @property
    def _first_client(self) -> str:
        return next(client for client, shard in self.summary.clients.items() if shard.rows)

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
            objectives = objectives_of(self.blueprint)
            # So may a loss be one module that outlasts this.
            stack.callback(Snapshot({"": objectives.training.rule}).restore)
            copy = ModelCopy(
                model, weights, objectives, self.signature.casting.call, self._first_client
            )
            yield stack.enter_context(closing(copy))

    def _batches(self, sample: Sample, own: OwnCode | None) -> list[Tensors]:
        """The sample itself, and then with other labels. `own` is any code that takes them."""
        casting, loss, classes = self.blueprint.casting, self.blueprint.loss, 2
        if own:
            batch = cast_for_own_code(sample.columns, casting, own)
            return [batch, *relabelled(batch, classes)]
        batch, axis = (
            cast(sample.columns, casting, loss),
            CLASS_AXES.get(loss) if isinstance(loss, str) else 0,
        )
        if casting.output_shape and self.signature.has_accuracy and axis is not None:
            classes = casting.output_shape[axis]
        return [batch, *relabelled(batch, classes)]

    def _made_up(self, own: OwnCode | None) -> list[Tensors]:
        """Real records are never compared, so that a refusal says nothing of them."""
        plain, *varied = self._batches(made_up_like(self.summary.samples[0]), own)
        return [*varied, plain]

    def made_up_for_own_code(self) -> list[Tensors]:
        return self._made_up(self._own_training)

    def _train(
        self, copy: ModelCopy, job: Job, *, updates_itself: bool = False
    ) -> tuple[Tensors, Pace]:
        """Returns the rows and the pace with which the first client has succeeded."""
        batches, passed = (
            self._batches(self.summary.samples[0], self._own_training),
            list[tuple[Tensors, Pace]](),
        )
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
        size = 1 if job.privacy and job.privacy.noises_metrics else job.scoring_batch_size
        kinds = {
            (pace := pace_of(shard.rows, size, None, 1, 1)).smaller(): (split, pace)
            for split, shards in self.summary.held_out.items()
            for shard in shards
            if shard.rows
        }

        # The user's own metrics may well refuse a few rows, such as those of one class.
        metrics = [each for each in self.blueprint.metrics if not each.function]
        blaming = blaming_own_code if self._own_scoring else _blaming

        def attempt(split: str, real: Pace, batch: Tensors, pace: Pace) -> None:
            copy.reset()
            for rows, real_rows in zip(pace.sizes(), real.sizes(), strict=True):
                tally = Tally(metrics, are_probabilities=self.blueprint.gives_probabilities)
                with blaming(f"scoring fails on a batch of {real_rows} from the {split} data"):
                    inference.evaluate(copy.replica, [repeated(batch, rows)], tally, is_trial=True)

        for split, real in kinds.values():
            batches = self._batches(self.summary.samples[0], self._own_scoring)
            batches[:1] = batches[:1] if self.blueprint.own else [batch]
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
    except InvalidInput as error:
        raise InvalidInput(f"{what}: {error}") from error
    except Exception as error:
        raise user_error(what, error) from error


@contextmanager
def blaming_own_code(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise explained(what, error, with_traceback=True) from error


@contextmanager
def watching_calls(model: nn.Module, watch: Callable[..., None]) -> Iterator[None]:
    """By a hook for all modules, since resetting a copy would remove one of its own."""

    def hook(module: nn.Module, args: tuple[Any, ...]) -> None:
        if module is model:
            watch(*args)

    with register_module_forward_pre_hook(hook):
        yield


def _checksums(tensors: Tensors) -> dict[str, int]:
    return dict(zip(tensors, checksums(tensors).tolist(), strict=True)) if tensors else {}


def _holds_a_tensor_twice(copy: ModelCopy) -> bool:
    """In one layer that has two names, or outside the layers. Older workers lose its gradient."""
    layers = [layer for _, layer in copy.model.named_modules(remove_duplicate=False)]
    trained = [layer for layer in layers if list(layer.parameters(recurse=False))]
    homes = {id(layer._parameters) for layer in layers}
    homes |= {id(vars(layer).get("_flat_weights")) for layer in layers}
    places = copy.replica.snapshot().places_of(copy.parts.parameters.values())
    return len(set(trained)) < len(trained) or any(id(holder) not in homes for holder, *_ in places)
