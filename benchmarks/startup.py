"""How long two examples take from their launch, and how much of that is fedq's own start-up.

    python benchmarks/startup.py [--repeats N]

Needs the `examples` extra, and Debian's dataset-fashion-mnist. The first run installs RabbitMQ.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from peers.environments import install_rabbitmq

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("sdk", "coordinator", "worker", "common", "protos")
# What any training script pays: torch imports its compiler with the first optimizer.
ONLY_TORCH = "import torch; torch.optim.SGD([torch.zeros(1)])"
# fedq imports it more quickly, and that saving should not hide its own costs.
WITHOUT_COLLECTOR = f"import gc; gc.disable(); {ONLY_TORCH}; gc.freeze()"


class Times(NamedTuple):
    to_model: float
    to_exit: float
    in_rounds: float


def seconds_of(script: str) -> float:
    began = time.time()
    subprocess.check_call([sys.executable, "-c", script])
    return time.time() - began


def timed(job: Path, *flags: str) -> Times:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "fedq", "run", job, f"--out={out}", "--log-level=error"]
        began = time.time()
        subprocess.check_output([*command, *flags])
        ended = time.time()
        history = map(json.loads, Path(out, "history.jsonl").read_text().splitlines())
        written = Path(out, "model.safetensors").stat().st_mtime
        return Times(written - began, ended - began, sum(each["seconds"] for each in history))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=5)
    repeats = range(parser.parse_args().repeats)
    install_rabbitmq()
    # As pip leaves an installed package.
    subprocess.check_call([sys.executable, "-m", "compileall", "-q", *PACKAGES], cwd=ROOT)
    print(
        "| Seconds | To the model | To the exit | In rounds | Torch alone | Without its collector |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        digits = shutil.copytree(ROOT / "examples" / "digits", Path(scratch, "digits"))
        subprocess.check_output([sys.executable, digits / "prepare.py"])
        cases = {
            "digits": (digits, []),
            "fashion_mnist, `--broker local`": (
                ROOT / "examples/fashion_mnist",
                ["--broker=local"],
            ),
        }
        for name, (folder, flags) in cases.items():
            scripts = ONLY_TORCH, WITHOUT_COLLECTOR
            runs = [
                (*timed(folder / "job.toml", *flags), *map(seconds_of, scripts)) for _ in repeats
            ]
            figures = (f"{median(column):.2f} |" for column in zip(*runs, strict=True))
            print(f"| {name} |", *figures, flush=True)


if __name__ == "__main__":
    main()
