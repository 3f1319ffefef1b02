"""Entering a worker's claims and results in its site's audit log."""

import hashlib
from typing import Any

from fedq_common.audit import Event, LedgerState
from fedq_protos.names import Blob
from fedq_protos.reports import Claim, Failed, Result
from fedq_protos.secure_steps import Mask, Open, SecureStep
from fedq_protos.tasks import Request, Task, TaskHeader
from fedq_protos.wire import encode


def event_of(task: TaskHeader, report: Claim | Result, ledger: LedgerState | None = None) -> Event:
    body = encode(report)
    fields: dict[str, Any] = {}
    if isinstance(task, Request):
        fields |= {"run": task.run, "round": task.round, "work": task.kind}
    if isinstance(task, Task):
        fields["weights"] = task.weights.sha256
    if isinstance(task, SecureStep) and isinstance(step := task.step, Mask | Open):
        fields |= {"purpose": step.cohort.slot.purpose, "cohort": step.cohort.members}
    if isinstance(report, Result):
        fields["uploads"] = {each.id: each.blob for each in report.uploads()}
        if isinstance(report.outcome, Failed):
            fields["failure"] = report.outcome.explained
    return Event(
        worker=report.worker,
        kind="claim" if isinstance(report, Claim) else "result",
        task=task.id,
        message=Blob(sha256=hashlib.sha256(body).hexdigest(), size=len(body)),
        ledger=ledger,
        **fields,
    )
