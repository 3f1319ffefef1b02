"""Secure aggregation in the trainer: a task's outcome stays at the site, and a receipt leaves."""

import hashlib
import json
import math
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from fedq_common.code import Unavailable
from fedq_common.files import blob_of
from fedq_common.secure import encoding, figures
from fedq_common.secure.charter import Violation
from fedq_common.secure.site import KeptResult, SiteProtocol
from fedq_common.signing import SigningKey
from fedq_common.strategies import strategy_named
from fedq_common.tensors import TensorFile, load_tensors, mismatches, save_tensors
from fedq_protos.canonical import canonical_json
from fedq_protos.metrics import is_figure_name
from fedq_protos.names import Blob
from fedq_protos.reports import (
    ClientOutcome,
    CountOutcome,
    EvaluateOutcome,
    JoinOutcome,
    MaskOutcome,
    OpenOutcome,
    Outcome,
    ReceiptOutcome,
    TrainOutcome,
    Upload,
)
from fedq_protos.secure import Masking, Receipt
from fedq_protos.secure_steps import Join, Mask, SecureStep
from fedq_protos.shards import AtSite
from fedq_protos.surveys import Survey, SurveyOutcome
from fedq_protos.tasks import UPDATE_UPLOAD, Evaluate, Task, Train
from fedq_worker.site.store import NO_CONDITIONAL_WRITES, can_keep_a_ledger
from fedq_worker.trainer.privacy.budget import SiteBudget
from fedq_worker.trainer.privacy.redaction import Refused
from fedq_worker.trainer.privacy.releases import NOT_INPUTS
from fedq_worker.trainer_protocol import Setup

# Of a task and its parts, what differs between sites by nature. All else must be the same.
_OWN_TO_A_SITE = {
    "task": ("site",),
    "work": ("clients", "shard", "client", "state"),
    "privacy": ("noise",),
    "source": ("site", "part", "client", "holdout_mark"),
}
_SALT_BYTES = 32


class SecureAggregation:
    def __init__(self, setup: Setup, budget: SiteBudget) -> None:
        self._setup, self._budget = setup, budget

    @cached_property
    def _protocol(self) -> SiteProtocol:
        setup = self._setup
        if not (setup.secure_aggregation and setup.key):
            raise Unavailable(f"the file of site {setup.site} has no [secure_aggregation]")
        key, store = SigningKey(Path(setup.key)), self._budget.store
        if not can_keep_a_ledger(store):
            raise Refused(NO_CONDITIONAL_WRITES)
        return SiteProtocol(setup.site, setup.secure_aggregation, key, store, self._budget.pulse)

    @contextmanager
    def _redacting(self) -> Iterator[None]:
        with self._budget.redacting():
            try:
                yield
            except Violation as error:
                raise Refused(str(error)) from None

    def step(self, task: SecureStep) -> Outcome:
        with self._redacting():
            if isinstance(step := task.step, Join):
                return JoinOutcome(key=self._protocol.join(step.charter))
            if isinstance(step, Mask):
                return self._mask(step)
            return OpenOutcome(shares=self._protocol.open(step.cohort, step.envelopes))

    def _mask(self, step: Mask) -> MaskOutcome:
        shutil.rmtree(outbox := self._setup.outbox, ignore_errors=True)
        outbox.mkdir()
        start = TensorFile(self._setup.path(step.weights)) if step.weights else None
        pieces, envelopes = self._protocol.mask(step.cohort, start, step.weights, outbox)
        digest = hashlib.sha256()
        with (outbox / UPDATE_UPLOAD).open("wb") as file:
            for piece in pieces:
                digest.update(piece)
                file.write(piece)
            blob = Blob(sha256=digest.hexdigest(), size=file.tell())
        return MaskOutcome(masked=Upload(id=UPDATE_UPLOAD, blob=blob), envelopes=envelopes)

    def receipt_for(self, task: Task | Survey, compute: Callable[[], Outcome]) -> ReceiptOutcome:
        """A result that is kept is not computed again."""
        assert task.masking
        with self._redacting():
            protocol, slot, client = self._protocol, task.masking.slot, self._admit(task)
            inputs = _sha256(canonical_json(task, without=NOT_INPUTS))
            fresh = None
            if not (kept := protocol.kept(slot, client, inputs)):
                if task.kind == "train":
                    protocol.forget_updates_before(slot)
                fresh = self._to_keep(task, client, inputs, compute())
                kept = protocol.keep(slot, fresh, self._setup.outbox)
            for state in (each.state for each in kept.outcome.clients if kept != fresh):
                self._setup.outbox.mkdir(exist_ok=True)
                if state:
                    protocol.fetch(slot, state, self._setup.outbox / state.id)
            return kept.outcome

    def _admit(self, task: Task | Survey) -> str:
        """Returns the name on its receipt."""
        assert task.masking
        charter = self._protocol.charter_of(task.masking.slot.run)
        if (task.kind == "train") != (task.masking.slot.purpose == "train"):
            raise Violation("the task is not of its slot's kind")
        if isinstance(task, Survey):
            dataset, client = task.dataset, task.kind
        else:
            if len(shards := task.work.shards()) > 1:
                raise Violation("a private site trains one client at a time")
            if isinstance(task.work, Evaluate) and task.work.totals:
                raise Violation("a user's own metric cannot be summed under masks")
            source = shards[0].source
            dataset, client = (
                (source.dataset, str(source.part)) if isinstance(source, AtSite) else (None, "0")
            )
        if isinstance(task, Task) and isinstance(task.work, Train):
            client = task.work.clients[0].client
            if client not in charter.sites[self._setup.site]:
                raise Violation(f"the charter has no client {client!r:.100} at this site")
        if dataset != charter.dataset:
            raise Violation("the charter is for another dataset")
        return client

    def _to_keep(
        self, task: Task | Survey, client: str, inputs: str, outcome: Outcome
    ) -> KeptResult:
        examples, its_figures = _figures_of(task, outcome)
        clients: list[ClientOutcome] = []
        tensors: dict[str, Any] = {}
        is_narrow = True
        if isinstance(task, Task) and isinstance(outcome, TrainOutcome) and task.masking:
            tensors, is_narrow = self._checked_update(task, task.masking, outcome.update)
            state = self._salted(outcome.clients[0].state)
            clients = [ClientOutcome(client=client, examples=examples, loss_sum=0, state=state)]
        receipt = Receipt(
            site=self._setup.site,
            client=client,
            examples=examples,
            nonce=secrets.token_hex(16),
            is_narrow=is_narrow,
            terms=_terms_of(task),
            figures={name: len(each) for name, each in its_figures.items()},
        )
        return KeptResult(
            inputs=inputs,
            outcome=ReceiptOutcome(receipt=receipt, clients=clients),
            figures={k: [*map(str, v)] for k, v in encoding.fixed_point(its_figures).items()},
            **tensors,
        )

    def _checked_update(
        self, task: Task, masking: Masking, upload: Upload | None
    ) -> tuple[dict[str, Any], bool]:
        """What the coordinator checks of a plain one. Returns its fields of the kept result."""
        assert isinstance(task.work, Train)
        start = TensorFile(self._setup.path(task.weights))
        model = (
            start.specs,
            masking.parameters,
            strategy_named(task.work.strategy, task.blueprint.strategy),
        )
        fields = {"weights": task.weights, "segments": (segments := encoding.segments_of(*model))}
        if not upload:
            return fields, True
        update = TensorFile(self._setup.outbox / upload.id)
        for problem in mismatches(encoding.uploaded_specs(*model), update.specs).values():
            raise Violation(problem)
        is_narrow, clipping = encoding.inspect(segments, update, start, masking.clip)
        return fields | {
            "update": upload,
            "clipping": clipping if masking.clip else None,
        }, is_narrow

    def _salted(self, state: Upload | None) -> Upload | None:
        """Its hash leaves the site, and could otherwise confirm a guess at its content."""
        if not state:
            return None
        tensors = load_tensors(path := self._setup.outbox / state.id)
        for name in (name for name, each in tensors.items() if each.isnan().any()):
            raise Violation(f"its state's tensor {name!r} holds NaN")
        salt = torch.tensor(list(secrets.token_bytes(_SALT_BYTES)), dtype=torch.uint8)
        save_tensors(tensors | {"salt": salt}, path)
        return Upload(id=state.id, blob=blob_of(path))


def _figures_of(task: Task | Survey, outcome: Outcome) -> tuple[int, encoding.Figures]:
    """With the number of examples that they stand for. An outcome of no known kind has none."""
    if isinstance(outcome, TrainOutcome) and outcome.clients:
        (done,) = outcome.clients
        if not all(map(math.isfinite, [done.loss_sum, *done.numbers.values()])):
            raise Violation("its training loss, or another of its numbers, is NaN or infinite")
        for key in (key for key in done.numbers if not is_figure_name(key)):
            raise Violation(f"it gave a number as {key!r}, which cannot be recorded")
        return done.examples, figures.of_training(done)
    if isinstance(outcome, SurveyOutcome) and (its := outcome.profile) and its.statistics:
        labels = dict.fromkeys(its.statistics.labels, its.layout.classes or [])
        rows = 0 if its.statistics.is_withheld else its.statistics.rows
        return rows, figures.of_statistics(
            its.statistics, its.preparation.categorical | labels
        ) if rows else {}
    if isinstance(task, Task) and isinstance(outcome, EvaluateOutcome):
        rows = task.work.shards()[0].rows if outcome.examples is None else outcome.examples
        return rows, figures.of_scores(outcome, rows) if rows else {}
    if isinstance(task, Task) and isinstance(outcome, CountOutcome):
        return task.work.shards()[0].rows, {"counts": figures.exact(outcome.counts)}
    raise Violation(f"a task of the kind {task.kind} has nothing to be summed")


def _terms_of(task: Task | Survey) -> str:
    fields = json.loads(canonical_json(task, without=NOT_INPUTS))
    parts = {"task": fields}
    if isinstance(task, Task):
        source = fields["source"] = json.loads(canonical_json(task.work.shards()[0].source))
        parts |= {"work": fields["work"], "source": source}
        if isinstance(task.work, Train) and task.work.privacy:
            parts["privacy"] = fields["work"]["privacy"]
    for name, part in parts.items():
        for key in _OWN_TO_A_SITE[name]:
            part.pop(key, None)
    return _sha256(json.dumps(fields, sort_keys=True))


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
