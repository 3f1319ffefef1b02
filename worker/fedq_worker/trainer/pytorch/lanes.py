"""Copies of one model that train side by side, each on a stream of its own."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog

from fedq_worker.trainer.pytorch.cuda_graphs import stepper_for
from fedq_worker.trainer.pytorch.devices import unreserved_bytes
from fedq_worker.trainer.pytorch.replica import Replica
from fedq_worker.trainer.pytorch.stepper import Stepper, StepRule
from fedq_worker.trainer.pytorch.streams import Mark, Streams
from fedq_worker.trainer_protocol import Tier

log = structlog.get_logger()

# A strategy may alternate between two kinds of step, and each stepper holds an optimizer.
_STEPPERS_PER_LANE = 2


class Lane:
    """A replica with its steppers, and so its graphs. It trains one client at a time."""

    def __init__(self, index: int, replica: Replica, streams: Streams, tier: Tier) -> None:
        self.index, self.replica, self._streams, self._tier = index, replica, streams, tier
        self.steppers: list[Stepper] = []  # The one last used comes first.
        self._free_from: Mark = streams.mark()

    def stepper(self, rule: StepRule) -> Stepper:
        known = next((each for each in self.steppers if each.rule == rule), None)
        stepper = known or stepper_for(self.replica, rule, may_capture=self._tier != "eager")
        others = [each for each in self.steppers if each is not stepper]
        self.steppers = [stepper, *others][:_STEPPERS_PER_LANE]
        return stepper

    def free(self) -> None:
        """The lane's next turn will follow all that the main stream has been given so far."""
        self._free_from = self._streams.mark()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Afterwards the main stream may read what the lane made, until `free`."""
        streams, done = self._streams, self._free_from
        try:
            with streams.lane(self.index):
                streams.follow(self._free_from)
                try:
                    yield
                finally:
                    done = streams.mark()
        finally:
            streams.follow(done)


class Lanes:
    """One to begin with. More open once its step is captured, which also tells what each costs."""

    def __init__(self, first: Replica, streams: Streams, tier: Tier, asked: int | None) -> None:
        self._streams, self._tier = streams, tier
        self.open = [Lane(0, first, streams, tier)]
        self._asked = self._limit = asked if tier == "lanes" else 1
        self._opening_seconds = 0.0

    @property
    def replica(self) -> Replica:
        return self.open[0].replica

    @property
    def setup_seconds(self) -> float:
        """Spent on building and capturing, which later tasks need not repeat."""
        captures = (each.capture_seconds for lane in self.open for each in lane.steppers)
        return self._opening_seconds + sum(captures)

    @property
    def is_captured(self) -> bool:
        latest = [lane.steppers[0] for lane in self.open if lane.steppers]
        return bool(latest) and latest[0].is_captured and not any(s.why_eager for s in latest)

    @property
    def count(self) -> int:
        """How many may be used. Eager steps keep the host busy, so they gain nothing from more."""
        if not self.is_captured:
            return 1
        if self._limit is None:
            # An eager short batch needs as much again as the graph. Half is left for data.
            each = self.replica.nbytes + 2 * self.open[0].steppers[0].captured_bytes
            self._limit = 1 + unreserved_bytes(self.replica.device) // 2 // each
        return min(self._limit, self._streams.lanes)

    def lane_for(self, turn: int, build: Callable[[], Replica]) -> Lane:
        index = turn % self.count
        if index < len(self.open):
            return self.open[index]
        started = time.perf_counter()
        replica = build()
        self._opening_seconds += time.perf_counter() - started
        if replica.shares_tensors_with(self.replica):
            log.warning("training on one lane: the factory returns the same tensors every time")
            self._limit = 1
            return self.open[0]
        self.open.append(Lane(len(self.open), replica, self._streams, self._tier))
        log.debug("lane opened", lanes=len(self.open))
        return self.open[-1]

    def close_unusable(self) -> None:
        """Only while the device is idle, as for `rest`."""
        if any(each.why_eager for lane in self.open[1:] for each in lane.steppers):
            self._limit = 1  # The first lane's capture left no room for this one's.
        del self.open[self.count :]

    def rest(self) -> None:
        """Give back all the memory but the first replica's."""
        self.open = [Lane(0, self.replica, self._streams, self._tier)]
        self._limit = self._asked
