"""Whether a failed task is tried again. No I/O and no clock."""

from fedq_protos.reports import Failed

MAX_CRASHES = 3


class Retries:
    """One task's failures so far."""

    def __init__(self, refusal_patience: float) -> None:
        self._patience = refusal_patience
        self._crashes = 0
        self._refusers: set[str] = set()
        self._unanimous_since: float | None = None

    def final(self, failure: Failed, worker: str, workers: int, now: float) -> Failed | None:
        """The failure to report, or None to try again."""
        if failure.cause == "refusal":
            return failure if self._is_refused_by_all(worker, workers, now) else None
        if failure.cause == "error":
            return failure
        self._crashes += 1
        reason = f"set aside after {self._crashes} tries: {failure.reason}"
        return Failed(reason=reason) if self._crashes == MAX_CRASHES else None

    def _is_refused_by_all(self, worker: str, workers: int, now: float) -> bool:
        """And for a while, since the one worker that would accept may be just reconnecting."""
        self._refusers.add(worker)
        if len(self._refusers) < workers:
            self._unanimous_since = None
            return False
        if self._unanimous_since is None:
            self._unanimous_since = now
        return now - self._unanimous_since >= self._patience
