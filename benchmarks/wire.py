"""Seconds a round and the server's memory, for fedq, Flower and NVFlare, when no client trains.

    python benchmarks/wire.py [--rows tiny resnet18] [--systems nvflare fedq] [--rounds N]
    python benchmarks/wire.py --memory

Each client is a process that adds 1 to every weight, and the server averages. With --memory, fedq
runs alone, with 2 and with 16 clients on 2 workers, and its CPU time a GB is shown too. Each trial
has a network of its own with only loopback, and fails unless its final weights are the first plus
the number of rounds. The last column is a bare aio-pika script that only moves the bytes.

Needs Linux and the `benchmarks` extra. The first run installs the peers from PyPI, and RabbitMQ,
into the user's cache.
"""

import argparse
import json
import signal
import sys
import tempfile
from pathlib import Path

from peers import plot, runner, tables
from peers.figures import IDLE_MODEL, Figures
from peers.isolation import require_isolation
from peers.systems import OURS, SYSTEMS
from peers.trial import Trial, TrialFailed

ROOT = Path(__file__).resolve().parent.parent
CLIENTS = {"tiny": 4, "resnet18": 4, "vgg11": 2}
# Slow rounds vary little, and quick ones are cheap to repeat.
ROUNDS = {
    "flower": {"tiny": 4, "resnet18": 3, "vgg11": 3},
    "flower-fast": {"tiny": 200, "resnet18": 4, "vgg11": 3},
    "nvflare": {"tiny": 12, "resnet18": 6, "vgg11": 4},
    "fedq": {"tiny": 200, "resnet18": 12, "vgg11": 4},
    "fedq-store": {"tiny": 200, "resnet18": 12, "vgg11": 6},
    "bare": {"tiny": 200, "resnet18": 12, "vgg11": 4},
}
MEMORY_CLIENTS, MEMORY_WORKERS = (2, 16), 2
MEMORY_ROUNDS = {"resnet18": 4, "vgg11": 2}
IDLE_ROUNDS = 3


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--memory", action="store_true", help="the table of fedq's memory against its clients")
    add("--rows", nargs="+", choices=CLIENTS, help="models of 0.4, 47 and 531 MB; default: all")
    add("--systems", nargs="+", choices=SYSTEMS, help="default: all, or fedq with --memory")
    add("--rounds", type=int, help="for every trial; default: more for the quick ones")
    add(
        "--out",
        type=Path,
        default=ROOT / "runs" / "wire",
        help="for figures and logs, and its disk for the trials; default: runs/wire",
    )
    add("--plot", type=Path, help="default: performance.png in OUT")
    options = parser.parse_args()

    rows, systems = (MEMORY_ROUNDS, OURS) if options.memory else (CLIENTS, SYSTEMS)
    for name in [*(options.rows or []), *(options.systems or [])]:
        if name not in rows and name not in systems:
            parser.error(f"--memory takes the rows {list(rows)} and the systems {list(systems)}")
    if options.memory and options.plot:
        parser.error("--memory draws no plot")
    if options.plot and not options.plot.parent.is_dir():
        parser.error(f"--plot: the folder {options.plot.parent} does not exist")
    if options.rounds is not None and options.rounds < 2:
        parser.error("--rounds must be at least 2, because round 1 is not timed")

    options.out = options.out.resolve()
    options.plot = options.plot or options.out / "performance.png"
    options.rows = [row for row in rows if row in (options.rows or rows)]
    chosen = options.systems or (["fedq"] if options.memory else systems)
    options.systems = [system for system in systems if system in chosen]
    return options


def plan(options: argparse.Namespace) -> list[Trial]:
    def trial(system: str, model: str, clients: int, rounds: int) -> Trial:
        workers = MEMORY_WORKERS if options.memory else clients
        return Trial(system=system, model=model, clients=clients, workers=workers, rounds=rounds)

    trials = []
    if IDLE_MODEL not in options.rows:
        trials += [trial(system, IDLE_MODEL, 2, IDLE_ROUNDS) for system in options.systems]
    for model in options.rows:
        for system in options.systems:
            rounds = options.rounds or (MEMORY_ROUNDS if options.memory else ROUNDS[system])[model]
            counts = MEMORY_CLIENTS if options.memory else [CLIENTS[model]]
            trials += [trial(system, model, clients, rounds) for clients in counts]
    return trials


def measure(trials: list[Trial], out: Path, record: Path) -> Figures:
    with tempfile.TemporaryDirectory(dir=out) as name:
        scratch = Path(name)
        starts = {model: runner.Start(model, scratch) for model in {each.model for each in trials}}
        figures = Figures(trials, {model: start.size for model, start in starts.items()})
        for trial in trials:
            logs = out / "logs" / str(trial)
            print(f"{trial}, {trial.rounds} rounds: ", end="", file=sys.stderr, flush=True)
            try:
                figures.measured[trial] = runner.run(trial, starts[trial.model], scratch, logs)
                print(f"{figures.seconds(trial):.3g} s a round", file=sys.stderr)
            except TrialFailed as failure:
                figures.failed[trial] = str(failure)
                print(f"{failure}; see {logs}", file=sys.stderr)
            record.write_text(json.dumps(figures.as_json(), indent=2))
    return figures


def main() -> None:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the scratch folder goes.
    require_isolation()
    for system in options.systems:
        SYSTEMS[system].install()
    options.out.mkdir(parents=True, exist_ok=True)
    record = options.out / ("memory.json" if options.memory else "wire.json")
    figures = measure(plan(options), options.out, record)
    if options.memory:
        print(tables.memory(figures))
    else:
        print(tables.comparison(figures, options.rows))
        plot.draw(figures, options.rows, options.plot)
        print(f"plot: {options.plot}", file=sys.stderr)
    print(f"figures: {record}", file=sys.stderr)
    if figures.failed:
        sys.exit(f"failed: {', '.join(map(str, figures.failed))}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("interrupted")
