"""Which tier a trainer may use, after what has failed so far. No I/O and no clock."""

from cachetools import LRUCache

from fedq_protos.tasks import Task, Train
from fedq_worker.trainer_protocol import TIERS, AnyRequest, Tier

_REMEMBERED_RUNS = 1024


def highest_tier(*, capture: bool, lanes: int | None) -> Tier:
    return "eager" if not capture else "graph" if lanes == 1 else "lanes"


def below(tier: Tier) -> Tier:
    return TIERS[TIERS.index(tier) - 1]


class Fallbacks:
    """The runs whose tasks have succeeded only below the trainer's tier."""

    def __init__(self) -> None:
        self._tiers: LRUCache[str, Tier] = LRUCache(_REMEMBERED_RUNS)

    def to_try(self, task: AnyRequest, earned: Tier) -> list[Tier]:
        """Each in turn, for as long as the task fails."""
        first = min(earned, self._tiers.get(task.run, earned), key=TIERS.index)
        if not isinstance(task, Task) or task.uses_dp:
            return [first]
        # Scoring replays no graph, but may lack the memory that graphs and lanes hold.
        is_alone = isinstance(task.work, Train) and len(task.work.clients) == 1
        used = "graph" if first == "lanes" and is_alone else first
        return [first, *reversed(TIERS[: TIERS.index(used)])]

    def keep(self, run: str, tier: Tier) -> None:
        self._tiers[run] = tier
