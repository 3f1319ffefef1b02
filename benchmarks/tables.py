"""The time and memory that it takes to prepare a large raw CSV file.

    python benchmarks/tables.py [--rows 10000000]

It has 30 columns: a label, 3 of text and 26 of numbers, one cell in fifty of which is missing.
A tenth of the rows is prepared too. Memory is the process's own, without the pages of mapped
files, which the system takes back when it needs them. It exits with status 1 if a row of the large
file takes 1.3 times as long as one of the small, or memory rises by 1 GB.
"""

import argparse
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from fedq._planning.data import from_splits
from fedq_common.data.splits import open_splits
from fedq_protos.job import DataSettings

BLOCK, TEXTS, NUMBERS = 10_000, ["ward", "sex", "smoker"], 26
KEYS = {"label": "ill", "categorical": TEXTS, "missing": "mean", "normalize": "standard"}


def write(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    numbers = np.char.mod("%.2f", rng.normal(50, 20, (BLOCK, NUMBERS)))
    numbers[rng.random(numbers.shape) < 0.02] = ""
    texts = rng.choice(["low", "mid", "high"], (BLOCK, len(TEXTS)))
    cells = np.column_stack([rng.choice(["no", "yes"], BLOCK), texts, numbers])
    block = "".join(",".join(row) + "\n" for row in cells)
    with path.open("w") as file:
        print("ill", *TEXTS, *(f"x{each}" for each in range(NUMBERS)), sep=",", file=file)
        file.writelines([block] * (rows // BLOCK))


def own_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measure(rows: int) -> tuple[float, int]:
    """Seconds, and the most bytes above those at the start."""
    with tempfile.TemporaryDirectory() as scratch:
        write(path := Path(scratch, "rows.csv"), rows)
        data = DataSettings.model_validate({"train": str(path), "holdout": {"test": 0.1}} | KEYS)
        seen, is_done = [own_bytes()], threading.Event()

        def watch() -> None:
            while not is_done.wait(0.02):
                seen.append(own_bytes())

        threading.Thread(target=watch, daemon=True).start()
        start = time.perf_counter()
        summary = from_splits(open_splits(data, data.reading, 0, Path(scratch)), Path(scratch))
        seconds, rise = time.perf_counter() - start, max(seen) - seen[0]
        is_done.set()
        assert summary.tables[0].rows == rows
    print(f"{rows:,} rows: {seconds:.0f} s, {rise / 1e6:.0f} MB above idle", flush=True)
    return seconds, rise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows = parser.parse_args().rows
    (small, _), (large, rise) = measure(rows // 10), measure(rows)
    sys.exit(large > 13 * small or rise > 1e9)


if __name__ == "__main__":
    main()
