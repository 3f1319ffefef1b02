"""Runs one trial and measures it from outside, as the first process of the trial's namespace.

python -m peers.observer FOLDER TRIAL_JSON
"""

import json
import os
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import psutil

from peers.deployment import Deployment
from peers.driver import Driver
from peers.systems import DRIVERS
from peers.trial import Measurement, Memory, Trial, TrialFailed, history_file

_SEARCH_SECONDS = 0.5  # Finding processes costs far more than reading their memory.


class CpuSeconds(NamedTuple):
    available: float
    used_by_others: float

    @classmethod
    def so_far(cls) -> "CpuSeconds":
        """The namespace shows only the trial's processes, but the whole machine's totals."""
        own = 0.0
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                spent = process.cpu_times()
                own += spent.user + spent.system + spent.children_user + spent.children_system
        machine = psutil.cpu_times()
        available = sum(machine) - machine.guest - machine.guest_nice  # Also counted as `user`.
        return cls(available, available - machine.idle - machine.iowait - own)

    def others_share_since(self, start: "CpuSeconds") -> float:
        available = max(self.available - start.available, 0.01)
        return max(self.used_by_others - start.used_by_others, 0) / available


class MemoryLog:
    def __init__(self, driver: Driver, deployment: Deployment) -> None:
        self._driver, self._deployment = driver, deployment
        self._watched: dict[str, list[psutil.Process]] = {}
        self._next_search = 0.0
        self._samples: dict[str, list[int]] = defaultdict(list)

    def sample(self, *, search: bool = False) -> int:
        """Returns the sample's index."""
        if search or time.monotonic() > self._next_search:
            self._watched = self._driver.watched(self._deployment)
            self._next_search = time.monotonic() + _SEARCH_SECONDS
        for group, processes in self._watched.items():
            self._samples[group].append(sum(map(_resident_bytes, processes)))
        return len(self._samples["server"]) - 1

    def summary(self, timed: slice) -> dict[str, Memory]:
        return {
            group: Memory(
                peak=max(samples),
                peak_after_round_1=max(samples[timed]),
                median_after_round_1=median_low(samples[timed]),
            )
            for group, samples in self._samples.items()
        }


def _resident_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


def observe(trial: Trial, folder: Path) -> Measurement:
    driver, deployment = DRIVERS[trial.system], Deployment(trial, folder)
    memory, history = MemoryLog(driver, deployment), history_file(folder)
    deployment.on_tick = memory.sample

    def wait_for_round(number: int) -> None:
        def is_done() -> bool:
            return history.exists() and history.read_bytes().count(b"\n") >= number

        deployment.wait_until(is_done, f"round {number}")

    def spent() -> dict[str, float]:
        return {group: _cpu_seconds(each) for group, each in driver.watched(deployment).items()}

    driver.launch(deployment)
    wait_for_round(1)
    first_sample, first_cpu = memory.sample(search=True), CpuSeconds.so_far()
    before = spent()
    for number in range(2, trial.rounds + 1):
        wait_for_round(number)
    last_sample, last_cpu = memory.sample(), CpuSeconds.so_far()
    a_round = {group: (now - before[group]) / (trial.rounds - 1) for group, now in spent().items()}
    deployment.wait_until(lambda: driver.has_saved(deployment), "the final weights")
    return Measurement(
        round_seconds=[json.loads(line)["seconds"] for line in history.read_text().splitlines()],
        cpu_seconds_a_round=a_round,
        others_cpu_share=last_cpu.others_share_since(first_cpu),
        **memory.summary(slice(first_sample, last_sample + 1)),
    )


if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit("outside its namespace, a trial would never stop; run benchmarks/wire.py")
    try:
        measured = observe(Trial.model_validate_json(sys.argv[2]), Path(sys.argv[1]))
    except TrialFailed as failure:
        sys.exit(str(failure))
    print(measured.model_dump_json())
