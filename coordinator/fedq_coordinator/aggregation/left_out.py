"""A client that a round does not count."""

from dataclasses import dataclass

from fedq_coordinator.monitoring.monitor import LeftOutCause


@dataclass
class LeftOut(Exception):
    """Why a client does not count."""

    reason: str
    tensor: str | None = None
    traceback: str | None = None
    cause: LeftOutCause = "invalid"
