"""From a task to its outcome: the table of the kinds that this trainer can do."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch

from fedq_common.audit import LedgerState
from fedq_common.blob_files import empty
from fedq_common.code import Unavailable
from fedq_common.errors import InvalidInput
from fedq_common.tensors import load_tensors, save_tensors
from fedq_common.updates.patches import apply_patch
from fedq_protos.abilities import JOB_ABILITIES
from fedq_protos.reports import (
    Outcome,
)
from fedq_protos.secure_steps import SecureStep
from fedq_protos.shards import AtSite
from fedq_protos.surveys import Survey
from fedq_protos.tasks import Patch, Predict, Task
from fedq_worker.trainer import flower, survey
from fedq_worker.trainer.privacy.budget import SiteBudget
from fedq_worker.trainer.privacy.enforcer import PrivacyEnforcer
from fedq_worker.trainer.privacy.limits import code_objection
from fedq_worker.trainer.privacy.redaction import keeping_errors_here
from fedq_worker.trainer.pytorch.backend import TorchBackend
from fedq_worker.trainer.secure import SecureAggregation
from fedq_worker.trainer_protocol import AnyRequest, Setup, Tier

HANDLERS: dict[str, Callable[[TorchBackend, Task], Outcome]] = {
    "train": TorchBackend.train,
    "evaluate": TorchBackend.evaluate,
    "predict": TorchBackend.predict,
    "count_labels": TorchBackend.count_labels,
}
_FEATURES = ("compression", "personal", "shared", "privacy", "bf16", "channels_last", "model_state")
ABILITIES = frozenset(
    {*HANDLERS, *flower.HANDLERS, "survey", "statistics", *_FEATURES, *JOB_ABILITIES}
)


class Executor:
    """Hands each task to its kind's handler, by way of the site's privacy enforcement."""

    def __init__(self, setup: Setup, device: torch.device, pulse: Callable[[], None]) -> None:
        self._setup, self.backend = setup, TorchBackend(setup, device, pulse)
        self._pulse = pulse
        self._budget = SiteBudget(setup, self.backend.cache.datasets, pulse, self.backend.forget)
        self._enforcer = PrivacyEnforcer(setup, self._budget, self.backend)
        self._secure = SecureAggregation(setup, self._budget)

    def rebuild(self, patch: Patch) -> None:
        base, change = (load_tensors(self._setup.path(b)) for b in (patch.base, patch.blob))
        save_tensors(apply_patch(base, change), self._setup.incoming)

    def perform(self, task: AnyRequest, tier: Tier = "eager") -> Outcome:
        self.backend.cache.tier = tier
        if lacking := set(task.needs) - ABILITIES:
            raise Unavailable(f"this worker's fedq is too old for: {', '.join(sorted(lacking))}")
        if isinstance(task, SecureStep):
            return self._secure.step(task)
        if task.masking:
            return self._secure.receipt_for(task, partial(self._plain_outcome, task))
        return self._plain_outcome(task)

    def ledger_of(self, task: AnyRequest) -> LedgerState | None:
        """After a task that was charged, for a site's audit log."""
        if not (self._setup.key and isinstance(task, Task) and task.uses_dp):
            return None
        source = task.work.shards()[0].source
        return self._budget.state_of(source.dataset) if isinstance(source, AtSite) else None

    def _plain_outcome(self, task: Task | Survey) -> Outcome:
        cache = self.backend.cache
        if isinstance(task, Survey):
            return survey.answer(task, self._setup, cache.datasets, self._budget)
        if task.uses_dp and (reason := task.blueprint.arithmetic.privacy_objection()):
            raise InvalidInput(reason)
        if task.is_limited and (reason := code_objection(task.blueprint)):
            raise InvalidInput(f"the data has a privacy_limit, so {reason}")
        if isinstance(task.work, Predict):  # New records may have come since the last time.
            cache.close_site_data(task.run)
        secure = self._setup.secure_aggregation
        is_redacted = task.is_limited or (secure and secure.required and not task.masking)
        try:
            with keeping_errors_here(cache.clear) if is_redacted else nullcontext():
                return self._enforcer.perform(task, self._compute)
        except Exception:  # The operator may mend a file before the run is resumed.
            cache.close_site_data(task.run)
            raise

    def _compute(self, task: Task) -> Outcome:
        self._setup.outbox.mkdir(exist_ok=True)
        empty(self._setup.outbox)
        if task.blueprint.is_flower:
            return flower.perform(task, self._setup, self._pulse)
        return self.backend.run(HANDLERS[task.kind], task)
