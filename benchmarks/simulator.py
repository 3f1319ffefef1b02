"""Seconds a round with many small clients on one machine, for fedq and pfl-research.

    python benchmarks/simulator.py [--rounds N] [--repeats N] [--rows logistic mlp cnn]

The first run installs pfl from PyPI into the user's cache.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from peers import small_clients
from peers.environments import Environment
from peers.small_clients import BATCH, RATE, ROWS, WORKLOADS

PFL = Environment("pfl", "0.6.0", borrows_torch=True)
CORES = len(os.sched_getaffinity(0))


def settled(seconds: list[float]) -> float:
    """By the second half, a worker has seen most clients' data."""
    return median(seconds[len(seconds) // 2 :])


def with_pfl(name: str, rounds: int, threads: int) -> float:
    python, arguments = PFL.folder / "bin" / "python", map(str, (name, rounds, threads))
    output = subprocess.check_output(
        [python, "-m", "peers.pfl_rounds", *arguments], cwd=Path(__file__).parent, text=True
    )
    return settled(json.loads(output.splitlines()[-1]))


def with_fedq(name: str, rounds: int, *flags: str) -> float:
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(small_clients.__file__, folder := Path(scratch))
        np.savez(folder / "train.npz", **workload.arrays())
        (folder / "job.toml").write_text(f"""
            rounds = {rounds}
            model = {{ factory = "small_clients:{name}" }}
            data = {{ train = "train.npz", clients = {workload.population} }}
            round = {{ fraction = {workload.sampled / workload.population} }}
            train = {{ batch_size = {BATCH}, optimizer = {{ name = "sgd", lr = {RATE} }} }}
        """)
        command = [sys.executable, "-m", "fedq", "run", "job.toml", "--out=out", *flags]
        subprocess.check_output([*command, "--log-level=error"], cwd=folder)
        history = [*map(json.loads, (folder / "out" / "history.jsonl").read_text().splitlines())]
    assert [each["examples"] for each in history] == [workload.sampled * ROWS] * rounds
    return settled([each["seconds"] for each in history])


def side_by_side(name: str, rounds: int) -> tuple[float, float, float]:
    return (
        min(with_pfl(name, rounds, threads) for threads in {1, CORES}),
        with_fedq(name, rounds),
        with_fedq(name, rounds, "--workers=1"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3, help="taken in turn; the median is shown")
    parser.add_argument("--rows", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    PFL.install()
    print("| Seconds a round | pfl | fedq | fedq with `--workers 1` |\n|---|--:|--:|--:|")
    for name in options.rows:
        trials = [side_by_side(name, options.rounds) for _ in range(options.repeats)]
        print(name, trials, file=sys.stderr)
        row = f"{name}, {WORKLOADS[name].sampled} of {WORKLOADS[name].population:,} clients"
        figures = (f"{median(column):.2f} |" for column in zip(*trials, strict=True))
        print(f"| {row} |", *figures, flush=True)


if __name__ == "__main__":
    main()
