"""fedq on the workload: a private RabbitMQ, a coordinator, and one worker for each client."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import workload
from safetensors.torch import load_file

HERE = Path(__file__).parent


def write_job(folder: Path, model: str, clients: int, rounds: int) -> None:
    shape = (784,) if model == "tiny" else (3, 32, 32)
    np.savez(folder / "train.npz", x=np.zeros((clients, *shape), "f4"), y=np.zeros(clients, "i8"))
    (folder / "job.toml").write_text(
        f"rounds = {rounds}\n"
        f'model = {{ factory = "workload:build", args.name = "{model}", form = "recipe" }}\n'
        f'data = {{ train = "train.npz", clients = {clients} }}\n'
        'strategy = "add_one"\n'
        "round.clients_per_task = 1\n"
    )
    (package := folder / "add_one-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: add-one\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[fedq.strategies]\nadd_one = add_one:AddOne\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("clients", type=int)
    parser.add_argument("rounds", type=int)
    parser.add_argument("--store", action="store_true", help="through a shared folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_job(folder, options.model, options.clients, options.rounds)
        command = [sys.executable, "-m", "fedq", "run", "job.toml", "--out=out", "--broker=local"]
        command += [f"--workers={options.clients}", "--device=cpu", "--log-level=warning"]
        command += [f"--blob-store={folder}/store"] * options.store
        environment = os.environ | {"PYTHONPATH": f"{HERE}:{folder}", "OMP_NUM_THREADS": "1"}
        run = psutil.Popen(command, cwd=folder, env=environment, stdout=sys.stderr)
        history, memory = folder / "out/history.jsonl", []
        while run.poll() is None:
            if history.exists() and history.stat().st_size:
                with suppress(psutil.Error):
                    memory.append(run.memory_info().rss)
            time.sleep(0.05)
        if run.returncode:
            raise subprocess.CalledProcessError(run.returncode, command)
        seconds = [json.loads(line)["seconds"] for line in history.read_text().splitlines()]
        final = load_file(folder / "out/model.safetensors")
        for key, first in workload.build(options.model).named_parameters():
            assert final[key].allclose(first + options.rounds, atol=1e-3), key
    print(json.dumps({"seconds": seconds, "peak_rss": max(memory, default=0)}))


if __name__ == "__main__":
    main()
