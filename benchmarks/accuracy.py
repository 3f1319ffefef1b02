"""FedAvg's accuracy on Fashion-MNIST in NIID-Bench's set-up, beside the published figures.

    python benchmarks/accuracy.py [--partition iid|dirichlet] [--rounds 50] [--out DIR]

Trains niid_bench/job.toml with `fedq run`, once for each partition, and prints a Markdown table.
The same command resumes, and a larger --rounds goes on. The data, by Zalando Research, is what
`apt-get install dataset-fashion-mnist` installs.
"""

import argparse
import gzip
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

HERE = Path(__file__).resolve().parent
DATA = Path("/usr/share/datasets/fashion-mnist")
CLIENTS, ALPHA, MIN_EXAMPLES = 10, 0.5, 10
PUBLISHED = {"iid": "89.23 ± 0.45", "dirichlet": "88.09 ± 0.29"}
TITLES = {"iid": "IID", "dirichlet": f"Dirichlet {ALPHA}"}
CREDIT = """Test accuracy in %, the best over all rounds. The published figures are for 50 rounds of
NIID-Bench (arXiv 2102.02079), as the Flower project reran it:
https://github.com/adap/flower/tree/fdef7afb1dca3030553be302366cfd285ed6632c/baselines/niid_bench"""


def capped_dirichlet(labels: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.intp]:
    """Each example's client. Unlike fedq's `dirichlet`, NIID-Bench's deals no further class to a
    client that holds an even share of the examples."""
    owners = np.empty(len(labels), np.intp)
    while True:
        held = np.zeros(CLIENTS, np.intp)
        for label in np.unique(labels):
            rows = rng.permutation(np.flatnonzero(labels == label))
            shares = rng.dirichlet([ALPHA] * CLIENTS) * (held < len(labels) / CLIENTS)
            cuts = (shares.cumsum() / shares.sum() * len(rows)).astype(np.intp)
            for client, piece in enumerate(np.split(rows, cuts[:-1])):
                owners[piece] = client
                held[client] += len(piece)
        if held.min() >= MIN_EXAMPLES:
            return owners


def read_idx(name: str, header: int) -> NDArray[np.uint8]:
    return np.frombuffer(gzip.decompress((DATA / name).read_bytes()), np.uint8, offset=header)


def write_dirichlet_clients(folder: Path) -> list[str]:
    """Each call writes the same bytes, so a stored run recognises its data."""
    images = read_idx("train-images-idx3-ubyte.gz", header=16).reshape(-1, 1, 28, 28)
    labels = read_idx("train-labels-idx1-ubyte.gz", header=8)
    owners = capped_dirichlet(labels, np.random.default_rng(0))
    folder.mkdir(parents=True, exist_ok=True)
    files = [str(folder / f"{client}.npz") for client in range(CLIENTS)]
    for client, file in enumerate(files):
        np.savez(file, x=images[owners == client], y=labels[owners == client])
    return files


def train(partition: str, options: argparse.Namespace) -> list[float]:
    """The test accuracy after each round."""
    out = options.out.resolve() / partition
    command = [sys.executable, "-m", "fedq", "run", str(HERE / "niid_bench" / "job.toml")]
    command += [f"--out={out / 'run'}", "--broker=", f"--device={options.device}"]
    command += [f"--set=rounds={options.rounds}"]
    if options.workers is not None:
        command += [f"--workers={options.workers}"]
    if partition == "dirichlet":
        command += [f"--set=data.train={json.dumps(write_dirichlet_clients(out / 'clients'))}"]
    with subprocess.Popen(command, stdout=sys.stderr) as run:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: run.send_signal(received))
    if run.returncode:
        sys.exit(run.returncode)
    history = (out / "run" / "history.jsonl").read_text().splitlines()
    return [json.loads(line)["test_accuracy"] for line in history]


def table_row(partition: str, accuracies: list[float]) -> str:
    best = max(accuracies)
    when = f"{accuracies.index(best) + 1} of {len(accuracies)}"
    return f"| {TITLES[partition]} | {100 * best:.2f} | {when} | {PUBLISHED[partition]} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--partition", choices=PUBLISHED, help="default: both, in turn")
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--device", default="auto", help="as for `fedq run`")
    parser.add_argument("--workers", type=int, help="trainer processes; default: all in one")
    parser.add_argument(
        "--out",
        type=Path,
        default=HERE.parent / "runs" / "accuracy",
        help="keeps a folder for each partition; default: runs/accuracy",
    )
    options = parser.parse_args()
    if not DATA.is_dir():
        parser.error(f"{DATA} does not exist; `apt-get install dataset-fashion-mnist` makes it")

    partitions = [options.partition] if options.partition else list(PUBLISHED)
    rows = [table_row(partition, train(partition, options)) for partition in partitions]
    print("| Partition | fedq | In round | Published |", "|---|--:|--:|--:|", *rows, sep="\n")
    print(f"\n{CREDIT}")


if __name__ == "__main__":
    main()
