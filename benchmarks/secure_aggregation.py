"""What secure aggregation costs a round, beside a plain one and Flower's SecAgg+.

    python benchmarks/secure_aggregation.py [--sites 4] [--systems fedq-sites fedq-masked]

Each site is a process that adds 0.1 to every weight of a ResNet-18, of 47 MB. The trials are run
as those of wire.py are, and need the same.
"""

import argparse
import tempfile
from pathlib import Path

from peers import runner
from peers.isolation import require_isolation
from peers.systems import AT_SITES
from peers.trial import Trial

OUT = Path(__file__).resolve().parent.parent / "runs" / "secure_aggregation"
MODEL = "resnet18"
ROUNDS = {"fedq-sites": 8, "fedq-masked": 8, "flower-secagg": 3}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sites", type=int, default=4)
parser.add_argument("--systems", nargs="+", choices=AT_SITES, default=list(AT_SITES))
options = parser.parse_args()
require_isolation()
OUT.mkdir(parents=True, exist_ok=True)
print("| System | Seconds a round | MB up | Largest error | Server's MB after round 1 |")
print("|---|--:|--:|--:|--:|")
with tempfile.TemporaryDirectory(dir=OUT) as scratch:
    start, sites = runner.Start(MODEL, Path(scratch)), options.sites
    for system in options.systems:
        AT_SITES[system].install()
        trial = Trial(
            system=system,
            model=MODEL,
            clients=sites,
            workers=sites,
            rounds=ROUNDS[system],
            step=0.1,
        )
        its = runner.run(trial, start, Path(scratch), OUT / str(trial))
        up = f"{its.bytes_up / 1e6:.1f}" if its.bytes_up else ""
        memory = its.server.peak_after_round_1 / 1e6
        cells = (
            AT_SITES[system].title,
            f"{its.seconds:.3g}",
            up,
            f"{its.error:.1g}",
            f"{memory:.0f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)
