"""Where metrics and the status page find their runs: the service, or `fedq run`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fedq_coordinator.monitoring.ending import Ending
from fedq_coordinator.monitoring.run_record import RunRecord
from fedq_protos.metrics import SPLITS, is_figure_name
from fedq_protos.privacy import Balance
from fedq_protos.service import RunInfo

# A line of history.jsonl.
Round = Mapping[str, Any]
History = Sequence[Round]

# Enough to reach the last scores, where not every round has some.
RECENT_ROUNDS = 200


class WaitingRequest(NamedTuple):
    """It is not a run until its sites have answered."""

    owner: str
    obstacle: str


def figure_keys(record: Round) -> list[str]:
    """Those of its losses and metrics that are one number each, or None."""
    keys = (key for key in record if key.partition("_")[0] in SPLITS)
    return [
        key
        for key in keys
        if is_figure_name(name := key.partition("_")[2])
        and name != "confusion"
        and isinstance(record[key], int | float | None)
    ]


def last_scored(history: History) -> Round:
    """The last round with held-out scores, or else the last. A stopped run's last has none."""
    scored = (
        record
        for record in reversed(history)
        if any(not key.startswith("train") for key in figure_keys(record))
    )
    return next(scored, history[-1] if history else {})


def curves_of(history: History) -> dict[str, dict[str, str]]:
    """By chart, the keys of a round that are drawn, each with the name of its curve."""
    every_key = {key: value for record in history for key, value in record.items()}
    curves: dict[str, dict[str, str]] = {"loss": {}, "accuracy": {}}
    for key in sorted(figure_keys(every_key), key=lambda key: SPLITS.index(key.partition("_")[0])):
        split, _, name = key.partition("_")
        curves.setdefault(name, {})[key] = split
    curves.setdefault("privacy", {}).update(
        {"epsilon": "epsilon"} if "epsilon" in every_key else {}
    )
    return {title: keys for title, keys in curves.items() if keys}


class StatusSource:
    """As it is here, a coordinator that is still starting."""

    # Set once `fedq run` has ended.
    ending: Ending | None = None

    @property
    def knows_its_runs(self) -> bool:
        """Until then, a run that it does not list may yet be there."""
        return False

    @property
    def has_started(self) -> bool:
        """Until then it may have work that it does not know of."""
        return False

    def why_unready(self) -> str | None:
        return "starting up"

    def runs(self) -> list[RunInfo]:
        return []

    async def history(self, run: RunInfo) -> History:
        """The rounds that have been evaluated."""
        return []

    async def recent(self, run: RunInfo) -> History:
        """The last of them."""
        return (await self.history(run))[-RECENT_ROUNDS:]

    async def record(self, run: RunInfo) -> RunRecord | None:
        return None

    def waiting_requests(self) -> list[WaitingRequest]:
        return []

    def balances(self) -> dict[tuple[str, str], Balance]:
        """By an upload's identifier and name."""
        return {}
