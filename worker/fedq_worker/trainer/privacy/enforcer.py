"""A site's enforcement of its budgets. It takes no figure from a task that it can know itself.

For each task: check, reserve the run's cost, charge, compute, store, and send what was stored.
"""

from collections.abc import Callable
from typing import Protocol

import structlog

from fedq_common.privacy.accounting import require_opacus
from fedq_protos.reports import Outcome
from fedq_protos.shards import AtSite
from fedq_protos.tasks import Task, Train
from fedq_worker.trainer.privacy import limits
from fedq_worker.trainer.privacy.budget import SiteBudget
from fedq_worker.trainer.privacy.redaction import Refused
from fedq_worker.trainer.privacy.releases import StoredRelease
from fedq_worker.trainer_protocol import Setup

log = structlog.get_logger()


class _Backend(Protocol):
    def require_dp(self, task: Task) -> None: ...

    def forget(self) -> None: ...


class PrivacyEnforcer:
    """A crash after the charge costs nothing more: the retry is paid for under the same name."""

    def __init__(self, setup: Setup, budget: SiteBudget, backend: _Backend) -> None:
        self._setup, self._budget, self._backend = setup, budget, backend

    def perform(self, task: Task, compute: Callable[[Task], Outcome]) -> Outcome:
        sources = [s.source for s in task.work.shards() if isinstance(s.source, AtSite)]
        is_limited = any(self._setup.datasets[each.dataset].privacy_limit for each in sources)
        if not (is_limited or (sources and (task.uses_dp or task.planned))):
            return compute(task)
        require_opacus()
        if len(task.work.shards()) > 1:
            raise Refused("a private site trains one client at a time")
        (source,) = sources
        name, dataset = source.dataset, self._setup.datasets[source.dataset]
        with self._budget.redacting():
            if isinstance(task.work, Train) and not task.work.clients[0].steps:
                return compute(task)  # It reads nothing.
            if is_limited:
                self._budget.refuse(name, limits.task_objection(task, source, dataset))
            if not task.uses_dp:
                outcome = compute(task)
                if is_limited:  # The model has met records, and a later task could read it out.
                    self._backend.forget()
                return outcome
            release = StoredRelease(
                self._budget.store, task, self._setup.outbox, self._budget.pulse
            )
            if (stored := release.replay()) is not None:
                log.info("sending a stored result again")
                return stored
            self._backend.require_dp(task)
            self._budget.pay(task, source, release.name)
            return release.keep(compute(task))
