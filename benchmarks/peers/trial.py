"""One system on one workload, and what is measured of it."""

from pathlib import Path
from statistics import median

from pydantic import BaseModel


class Trial(BaseModel, frozen=True):
    system: str
    model: str
    clients: int
    workers: int
    rounds: int
    # What each client adds to every weight.
    step: float = 1

    def __str__(self) -> str:
        return f"{self.system}-{self.model}-{self.clients}"


class Memory(BaseModel):
    """Resident bytes, summed over some processes."""

    peak: int
    peak_after_round_1: int
    median_after_round_1: int


class Measurement(BaseModel):
    round_seconds: list[float]
    server: Memory
    broker: Memory | None = None
    # Of the server and the broker, after round 1. Processes that have ended are missed.
    cpu_seconds_a_round: dict[str, float]
    # Of the whole machine's CPU time after round 1. The kernel's threads count as others.
    others_cpu_share: float
    # The largest in the final weights.
    error: float = 0
    bytes_up: int | None = None

    @property
    def seconds(self) -> float:
        """Round 1 pays for start-up."""
        return median(self.round_seconds[1:])


class TrialFailed(Exception):
    pass


def history_file(folder: Path) -> Path:
    return folder / "out" / "history.jsonl"
