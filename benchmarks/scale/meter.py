"""Running a job through `fedq run`, and reading its costs from outside."""

import json
import signal
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import psutil

from support.processes import Broker, Command, Fleet, until

_PATIENCE_SECONDS = 900


@dataclass(frozen=True)
class Costs:
    """Of the rounds after the first, which fills caches and has not yet learnt a group size."""

    clients: int  # counted in those rounds
    tasks: int
    seconds: float
    coordinator_cpu: float
    broker_cpu: float
    # From the end of the imports to the first round: the data or the survey, the plan, the queues.
    start_seconds: float
    reissued: int  # tasks, in the whole run


class _History:
    """A growing history.jsonl, read once."""

    def __init__(self, path: Path) -> None:
        self._path, self._read = path, 0
        self.records: list[dict] = []

    def has(self, rounds: int) -> bool:
        if self._path.exists() and self._path.stat().st_size > self._read:
            with self._path.open("rb") as file:
                file.seek(self._read)
                lines = [line for line in file if line.endswith(b"\n")]
            self._read += sum(map(len, lines))
            self.records += map(json.loads, lines)
        return len(self.records) >= rounds


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _times(command: Command, event: str) -> list[float]:
    return [datetime.fromisoformat(each["timestamp"]).timestamp() for each in command.events(event)]


async def measure(
    fleet: Fleet, broker: Broker, workers: list[Command], job: Path, rounds: int
) -> Costs:
    """The job must have rounds to spare, so that its coordinator lives to be measured."""
    erlang = broker.erlang
    run = fleet.start("run", job, "--out", job.parent / "out", "--broker", broker.url)
    history = _History(job.parent / "out" / "history.jsonl")

    async def reading_after(number: int) -> tuple[int, float, float]:
        def is_reached() -> bool:
            for ended in (each for each in (run, *workers) if each.has_ended()):
                raise SystemExit(f"a process ended early:\n{ended.stderr[-3000:]}")
            return history.has(number)

        await until(is_reached, _PATIENCE_SECONDS)
        return len(history.records), _cpu_seconds(run.process), _cpu_seconds(erlang)

    first, coordinator_before, broker_before = await reading_after(1)
    last, coordinator_after, broker_after = await reading_after(first + rounds)
    run.signal(signal.SIGINT)
    await run.status()

    records, starting = history.records[first:last], run.events("starting")[0]
    tasks = {
        event["task"]
        for worker in workers
        for event in worker.events("task started")
        if event["run"] == starting["run"] and first < event["round"] <= last
    }
    # The survey has a connection of its own, before the run is "starting".
    connected_at = next(at for at in _times(run, "connected") if at > _times(run, "starting")[0])
    return Costs(
        clients=sum(len(record["clients"]) for record in records),
        tasks=len(tasks),
        seconds=sum(record["seconds"] for record in records),
        coordinator_cpu=coordinator_after - coordinator_before,
        broker_cpu=broker_after - broker_before,
        start_seconds=connected_at - _times(run, "model imported")[0],
        reissued=len(run.events("task issued again")),
    )
