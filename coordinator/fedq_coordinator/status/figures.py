"""Numbers as a person reads them."""

import math
import time
from datetime import UTC, datetime

from fedq_coordinator.monitoring.status_source import Round, figure_keys
from fedq_protos.metrics import SPLITS


def figure(record: Round, key: str) -> str:
    """Empty if the round has none."""
    if (value := record.get(key)) is None or not math.isfinite(value):
        return "not finite" if key in record else ""
    form = ".2%" if key.endswith("accuracy") and 0 <= value <= 1 else ".4g"
    uncertainty = record.get(f"{key}_uncertainty")
    return f"{value:{form}}" + (f" ± {uncertainty:{form}}" if uncertainty else "")


def headline_keys(record: Round) -> list[str]:
    """Every metric of the split that says most."""
    keys = figure_keys(record)
    by_split = ([key for key in keys if key.startswith(split)] for split in reversed(SPLITS))
    return next(filter(None, by_split), [])


def words(key: str) -> str:
    return key.replace("_", " ").capitalize()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def date(moment: datetime, with_time: bool = True) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d{' %H:%M UTC' * with_time}}"


def percent(share: float) -> str:
    return f"{100 * share:.5g}%"


def duration(seconds: float) -> str:
    for unit, size in {"days": 86400, "h": 3600, "min": 60}.items():
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{max(seconds, 0):.1f} s"


def ago(moment: float) -> str:
    seconds = time.time() - moment
    return f"{duration(seconds)} ago" if seconds >= 10 else "just now"
