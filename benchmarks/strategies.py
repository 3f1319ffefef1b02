"""Accuracy against rounds and against bytes for each strategy, on a skewed Fashion-MNIST split.

    python benchmarks/strategies.py [--data FOLDER] [--plot docs/strategies.png]

Runs examples/fashion_mnist with 10 clients (Dirichlet, alpha 0.3) and 20 steps a round, and prints
a Markdown table. Needs the `benchmarks` extra.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import accumulate
from pathlib import Path
from statistics import mean

import matplotlib.pyplot as plt

ROOT = Path(__file__).parent.parent
ROUNDS = 40
COMMON = [
    f"rounds={ROUNDS}",
    "data.clients=10",
    "data.partition={name='dirichlet', alpha=0.3}",
    "train={steps=20, batch_size=50, optimizer={name='sgd', lr=0.05}}",
    "round.clients_per_task=1",  # A group's one upload would flatter the uncompressed strategies.
]
VARIANTS = {
    "fed_avg_w": [],
    "fed_prox, mu 0.1": ["strategy={name='fed_prox', mu=0.1}"],
    "fed_avg_m": ["strategy=fed_avg_m"],
    "fed_adam": ["strategy=fed_adam"],
    "fed_yogi": ["strategy=fed_yogi"],
    "fed_adagrad": ["strategy=fed_adagrad"],
    "scaffold": ["strategy=scaffold"],
    "median": ["strategy=median"],
    "trimmed_mean": ["strategy=trimmed_mean"],
    "fed_buff": ["strategy=fed_buff"],
    "fed_scr, threshold 0.5": ["strategy={name='fed_scr', threshold=0.5}"],
    "fed_stc, sparsity 0.99": ["strategy={name='fed_stc', sparsity=0.99}"],
    "fed_avg_w, int8": ["compression.dtype=int8"],
    "fed_avg_w, top_k 0.01": ["compression.top_k=0.01"],
}

History = list[dict[str, float]]


def train(settings: list[str]) -> History:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "fedq", "run", ROOT / "examples/fashion_mnist/job.toml"]
        options = [f"--out={out}", "--broker=", "--log-level=warning"]
        changes = [f"--set={setting}" for setting in settings]
        subprocess.run([*command, *options, *changes], check=True, stdout=subprocess.DEVNULL)
        return [json.loads(line) for line in Path(out, "history.jsonl").read_text().splitlines()]


def table_row(name: str, history: History) -> str:
    accuracy = mean(record["test_accuracy"] for record in history[-5:])
    kilobytes = [
        f"{mean(record.get(key, 0) for record in history[1:]) / 1000:,.0f}"
        for key in ("bytes_up", "bytes_down", "bytes_state_up")
    ]
    return f"| {name} | {accuracy:.1%} | {' | '.join(kilobytes)} |"


def plot(histories: dict[str, History], path: Path) -> None:
    figure, (by_round, by_bytes) = plt.subplots(
        1, 2, figsize=(12, 4.6), sharey=True, layout="constrained"
    )
    for index, (name, history) in enumerate(histories.items()):
        accuracy = [100 * record["test_accuracy"] for record in history]
        megabytes = list(accumulate(record["bytes_up"] / 1e6 for record in history))
        style = {"color": f"C{index % 10}", "linestyle": "-" if index < 10 else "--"}
        by_round.plot(range(1, len(history) + 1), accuracy, label=name, **style)
        by_bytes.plot(megabytes, accuracy, **style)
    by_round.set(xlabel="Round", ylabel="Test accuracy (%)", ylim=(40, 88))
    by_bytes.set(xlabel="Updates uploaded so far (MB), client state not included", xscale="log")
    for axes in (by_round, by_bytes):
        axes.grid(alpha=0.3)
    figure.suptitle("Fashion-MNIST, 10 clients, Dirichlet alpha 0.3, 20 steps a round")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder with the four IDX files")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "strategies.png")
    options = parser.parse_args()
    data = [f"data.{split}={options.data.resolve()}" for split in ("train", "test") if options.data]

    print("| Strategy | Accuracy | Updates up | Weights down | State up |\n|---|--:|--:|--:|--:|")
    histories = {}
    for name, settings in VARIANTS.items():
        histories[name] = train([*COMMON, *data, *settings])
        print(table_row(name, histories[name]), flush=True)
    plot(histories, options.plot)


if __name__ == "__main__":
    main()
