"""Where metrics and the status page find their runs: the service, or `fedq run`."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedq_protos.privacy import Balance
from fedq_protos.service import RunInfo

# A line of history.jsonl.
Round = Mapping[str, Any]
History = Sequence[Round]

# By chart, the keys of a round that are drawn, each with the name of its curve.
CURVES = {
    "loss": {"train_loss": "train", "validation_loss": "validation", "test_loss": "test"},
    "accuracy": {"validation_accuracy": "validation", "test_accuracy": "test"},
    "privacy": {"epsilon": "epsilon"},
}


class StatusSource:
    """As it is here, a coordinator that is still starting."""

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

    async def latest(self, run: RunInfo) -> Round:
        """The last of them, or nothing."""
        return history[-1] if (history := await self.history(run)) else {}

    async def error(self, run: RunInfo) -> str | None:
        """Why it failed, unless that could quote a private record."""
        return None

    def balances(self) -> dict[tuple[str, str], Balance]:
        """By an upload's identifier and name."""
        return {}
