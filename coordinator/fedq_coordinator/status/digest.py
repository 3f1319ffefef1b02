"""All that is shown of a history, at a size that does not grow with it."""

import math
from collections import Counter
from itertools import islice
from typing import NamedTuple

from fedq_coordinator.monitoring.status_source import History
from fedq_coordinator.status.charts import Chart, charts_of
from fedq_protos.metrics import SPLITS

_LEFT_OUT_SHOWN = 50
_CLASSES_SHOWN = 32


class Absence(NamedTuple):
    round: int
    client: str
    reason: str | None


class Digest(NamedTuple):
    charts: list[Chart]
    rounds: int
    seconds: float
    bytes_up: int
    bytes_down: int
    is_private: bool
    # The latest ones, and how many there are in all.
    left_out: list[Absence]
    left_out_count: int
    # By site, the number of rounds whose scores lack it.
    unscored: Counter[str]
    # The latest of each split, by its key.
    confusions: dict[str, list[list[float]]]


def digest_of(history: History) -> Digest:
    def total(*keys: str) -> float:
        return math.fsum(record.get(key, 0) for record in history for key in keys)

    absences = (
        Absence(record["round"], each["client"], each.get("reason"))
        for record in reversed(history)
        for each in record.get("left_out", ())
    )
    return Digest(
        charts=charts_of(history),
        rounds=history[-1]["round"] if history else 0,
        seconds=total("seconds"),
        bytes_up=int(total("bytes_up", "bytes_state_up")),
        bytes_down=int(total("bytes_down", "bytes_state_down", "bytes_data")),
        is_private=any("epsilon" in record for record in history),
        left_out=list(islice(absences, _LEFT_OUT_SHOWN)),
        left_out_count=sum(len(record.get("left_out", ())) for record in history),
        unscored=Counter(site for record in history for site in record.get("missing_sites", ())),
        confusions={
            key: matrix
            for record in history
            for key in (f"{split}_confusion" for split in SPLITS)
            if isinstance(matrix := record.get(key), list) and len(matrix) <= _CLASSES_SHOWN
        },
    )
