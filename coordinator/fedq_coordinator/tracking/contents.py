"""What MLflow is told of a run, and what it is not."""

import json
import re
from collections.abc import Iterator
from typing import Any

from fedq_coordinator.monitoring.redaction import names_a_secret, without_logins
from fedq_coordinator.monitoring.status_source import Round
from fedq_protos.job import Job
from fedq_protos.metrics import SPLITS

_WITHHELD = "(withheld)"
_LONGEST_NAME, _LONGEST_VALUE = 200, 5000


def settings_of(job: Job) -> dict[str, str]:
    """Every key that has a value, defaults included, named as for --set."""

    def screened(value: Any, key: str = "") -> Any:
        if value is not None and (names_a_secret(key) or (job.privacy and "seed" in key)):
            return _WITHHELD
        if isinstance(value, dict):
            return {without_logins(name): screened(each, name) for name, each in value.items()}
        if isinstance(value, list):
            return [screened(each) for each in value]
        return without_logins(value) if isinstance(value, str) else value

    return {
        ".".join(path)[:_LONGEST_NAME]: (
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        )[:_LONGEST_VALUE]
        for path, value in _leaves(screened(job.model_dump(mode="json")))
        if value not in (None, [])
    }


def numbers_of(record: Round, job: Job) -> dict[str, float]:
    """A site's are named like `sites/north/test_loss`. Under privacy, only what was released."""
    return {
        "/".join(path): value
        for path, value in _leaves(record)
        if isinstance(value, int | float) and path[0] not in ("round", "staleness")
        if not job.privacy or path[-1].partition("_")[0] in (*SPLITS, "epsilon")
    }


def _leaves(table: Round, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each step of a path has only the characters that MLflow allows in any part of a name."""
    for key, value in table.items():
        place = (*path, re.sub(r"[^\w -]", "_", key) or "_")
        if isinstance(value, dict):
            yield from _leaves(value, place)
        else:
            yield place, value
