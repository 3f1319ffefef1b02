"""How much training a run has left, for whoever may start more workers for it."""

from typing import NamedTuple


class Outlook(NamedTuple):
    seconds_a_round: float
    rounds_left: float
    # How many could train at once without changing the result.
    most_workers: int
    threads_a_worker: int
