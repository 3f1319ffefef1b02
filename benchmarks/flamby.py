"""Two of FLamby's federations, from their raw files and job files alone.

    python benchmarks/flamby.py HEART_FOLDER TCGA.csv

HEART_FOLDER holds the UCI files that examples/hospitals names. TCGA.csv has FLamby's 39 features
with `E` and `T`, and its `centre` and `split` for each patient. It exits with status 1 if a mean
is under its target.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SEEDS = range(42, 47)
HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
EXAMPLE = Path(__file__).parents[1] / "examples" / "hospitals"
TCGA_JOB = """
rounds = 5
[model]
factory = "torch.nn:Linear"
args = { in_features = 39, out_features = 1 }
[data]
train = "tcga.csv"
label = ["E", "T"]
partition = { name = "by_column", column = "centre" }
holdout = { column = "split" }
[train]
loss = "cox"
steps = 100
batch_size = 8
optimizer = { name = "sgd", lr = 0.01 }
[strategy]
name = "fed_adam"
server_lr = 0.1
beta2 = 0.999
tau = 1e-8
[evaluate]
metrics = ["c_index"]
"""


def reaches(target: float, key: str, job: Path, *options: str) -> bool:
    values = []
    for seed in SEEDS:
        out = job.parent / f"seed-{seed}"
        command = ["run", str(job), f"--out={out}", f"--set=seed={seed}", "--log-level=warning"]
        subprocess.run(
            [sys.executable, "-m", "fedq", *command, *options],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        values.append(json.loads((out / "history.jsonl").read_text().splitlines()[-1])[key])
    mean, spread = statistics.mean(values), statistics.stdev(values)
    print(
        f"{key}: {mean:.3f} ± {spread:.3f}, from {[round(each, 3) for each in values]}", flush=True
    )
    return mean >= target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heart", type=Path)
    parser.add_argument("tcga", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "hospitals")
        shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("runs", "state"))
        for name in HOSPITALS:
            shutil.copy(given.heart / f"processed.{name}.data", folder / name)
        shutil.copy(given.tcga, Path(scratch, "tcga.csv"))
        (tcga_job := Path(scratch, "tcga.toml")).write_text(TCGA_JOB)
        sites = [f"--site={folder / name / 'site.toml'}" for name in HOSPITALS]
        results = [
            reaches(0.79, "test_c_index", tcga_job),
            reaches(0.76, "test_accuracy", folder / "job.toml", "--broker=local", *sites),
        ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
