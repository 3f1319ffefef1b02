"""Where each open task is: in the backlog, in the queue or with a worker. No I/O and no clock."""

from dataclasses import dataclass, field
from itertools import islice, takewhile

from fedq_common.transport.interface import QueueStats

_TASKS_PER_WORKER = 2
# A worker that is heard this much later than another's claim was not just on its last words.
_LATE_WORD_SECONDS = 1


@dataclass(frozen=True)
class Timeouts:
    # For the next heartbeat of a worker that has a task.
    silence: float = 10
    # For a claim, once the queue is empty.
    claim: float = 5
    # For a claim while the queue is never empty. Doubles each time, as tasks may just be long.
    queue: float = 60
    # For a worker that will take a task which all the others have refused.
    refusal: float = 5
    # After which the broker drops a task that no worker has taken.
    expiry: float | None = None


@dataclass
class _Sent:
    waiting_since: float  # for a worker that is not busy with an earlier task
    # Since when neither the queue nor the inbox can have held it or its claim.
    missing_since: float | None = None
    holders: dict[str, float] = field(default_factory=dict)  # worker: when last heard
    started_at: float = 0


class TaskLeases:
    """Of one site. After a crash every task starts in the backlog again, which costs only time."""

    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._backlog: dict[str, None] = {}
        self._sent: dict[str, _Sent] = {}
        self._requeues: dict[str, int] = {}
        # By task, its workers in the order of their starts. A rank outlasts an outage.
        self._first_heard: dict[str, dict[str, float]] = {}
        # The site has no worker, and a task is already waiting for the first one.
        self._is_unserved = False
        # Each worker that started an open task and has not been heard of since, with that task.
        self._last_seen_on: dict[str, str] = {}

    def __contains__(self, task: str) -> bool:
        return task in self._backlog or task in self._sent

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    @property
    def running(self) -> int:
        return sum(bool(sent.holders) for sent in self._sent.values())

    @property
    def waiting(self) -> int:
        return len(self._backlog) + len(self._sent) - self.running

    def started_at(self, task: str) -> float:
        """When the worker that holds it began."""
        return self._sent[task].started_at

    def add(self, task: str) -> None:
        self._backlog[task] = None

    def remove(self, task: str) -> None:
        self._backlog.pop(task, None)
        self._sent.pop(task, None)
        self._requeues.pop(task, None)
        self._first_heard.pop(task, None)
        self._last_seen_on = {w: on for w, on in self._last_seen_on.items() if on != task}

    def holders(self) -> dict[str, str]:
        """Each busy worker, with its task."""
        return {worker: task for task, sent in self._sent.items() for worker in sent.holders}

    def to_send(self, workers: int, now: float) -> list[str]:
        """Move tasks from the backlog, until the queue will keep every worker fed."""
        window = max(1, _TASKS_PER_WORKER * max(workers, len(self.holders())))
        room = 0 if self._is_unserved else max(0, window - len(self._sent))
        tasks = list(islice(self._backlog, room))
        for task in tasks:
            del self._backlog[task]
            self._sent[task] = _Sent(now)
        return tasks

    def claim(self, task: str, worker: str, now: float, *, redelivered: bool) -> bool:
        """A redelivery means that the broker lost the holder, so it need not fall silent first."""
        self._last_seen_on.pop(worker, None)
        self._is_unserved = False
        sent = self._sent.get(task)
        if sent and sent.holders.keys() - {worker} and not redelivered:
            return False
        if sent:
            sent.holders.clear()
        self._first_heard.get(task, {}).pop(worker, None)
        return self.hear(task, worker, now)

    def hear(self, task: str, worker: str, now: float) -> bool:
        """Note a sign of life. False if the task is not open."""
        if task not in self:
            return False
        self._backlog.pop(task, None)
        if not (sent := self._sent.setdefault(task, _Sent(now))).holders:
            sent.started_at = now
        sent.holders[worker] = now
        self._first_heard.setdefault(task, {}).setdefault(worker, now)
        self._last_seen_on[worker] = task
        return True

    def dismiss_if_outranked(self, task: str, worker: str) -> bool:
        """A worker that lost only its connection goes on, so the one that took over need not."""
        sent, first_heard = self._sent[task], self._first_heard[task]
        earlier = takewhile(lambda other: other != worker, first_heard)
        since = first_heard[worker] + _LATE_WORD_SECONDS
        if is_outranked := any(sent.holders.get(other, since) > since for other in earlier):
            del sent.holders[worker], self._last_seen_on[worker]
        return is_outranked

    def hand_back(self, task: str, worker: str, now: float) -> None:
        """The broker requeues the task as the worker leaves."""
        self._last_seen_on.pop(worker, None)
        if sent := self._sent.get(task):
            sent.holders.pop(worker, None)
            sent.missing_since = now

    def workers_lost_on(self, task: str) -> int:
        return sum(on == task for on in self._last_seen_on.values()) - (
            len(self._sent[task].holders) if task in self._sent else 0
        )

    def review(self, queue_stats: QueueStats, now: float) -> dict[str, str]:
        """Return to the backlog every task that seems lost, and say why each does."""
        lost, busy_ahead = {}, 0
        self._is_unserved = bool(queue_stats.queued and not queue_stats.workers)
        for task, sent in self._sent.items():
            if busy_ahead and busy_ahead >= queue_stats.workers:
                sent.waiting_since = now
            busy_ahead += len(sent.holders)
            if queue_stats.queued or queue_stats.unread:
                sent.missing_since = None
            elif sent.missing_since is None:  # It may have left just now, however rarely we look.
                sent.missing_since = now
            # An unread inbox may hold the very word that we are missing.
            if not queue_stats.unread and (reason := self._why_lost(task, sent, queue_stats, now)):
                lost[task] = reason
        for task in lost:
            del self._sent[task]
            self._requeues[task] = self._requeues.get(task, 0) + 1
        self._backlog = dict.fromkeys(lost) | self._backlog if lost else self._backlog
        return lost

    def _why_lost(self, task: str, sent: _Sent, queue_stats: QueueStats, now: float) -> str | None:
        if sent.holders:
            silent = now - max(sent.holders.values()) > self._timeouts.silence
            return f"worker {', '.join(sent.holders)} fell silent" if silent else None
        if sent.missing_since is not None and now - sent.missing_since > self._timeouts.claim:
            return "it left the queue, but no worker started it"
        limit = self._timeouts.queue * 2 ** min(self._requeues.get(task, 0), 10)
        is_overdue = queue_stats.workers and now - sent.waiting_since > limit
        return "no worker has reached it" if is_overdue else None

    def start_over(self, now: float) -> None:
        """The broker may have lost everything, and that is no task's fault. Workers work on."""
        unheld = [task for task, sent in self._sent.items() if not sent.holders]
        self._backlog = dict.fromkeys(unheld) | self._backlog
        self._sent = {task: sent for task, sent in self._sent.items() if sent.holders}
        for sent in self._sent.values():
            sent.holders = dict.fromkeys(sent.holders, now)
        self._last_seen_on.clear()
