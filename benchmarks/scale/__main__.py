"""What a client, a site and a task cost as their numbers grow, through a local RabbitMQ.

python benchmarks/scale [pool] [sites] [sleep] [--clients 10000] [--sites 200] [--workers 16]
"""

import argparse
import asyncio
import resource
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from cases import Bench, Row
from rich import box
from rich.console import Console
from rich.table import Table

from support.processes import Fleet

PARTS = ("pool", "sites", "sleep")
HEADINGS = (
    "Clients a second",
    "Wall ms a client",
    "Coordinator CPU ms a client",
    "Coordinator CPU ms a task",
    "Broker CPU ms a task",
    "Clients a task",
    "Start-up s",
    "Start-up ms a client",
    "Tasks issued again",
)


def figures(row: Row) -> list[str]:
    costs = row.costs
    return [
        f"{costs.clients / costs.seconds:.2f}",
        f"{1000 * costs.seconds / costs.clients:.2f}",
        f"{1000 * costs.coordinator_cpu / costs.clients:.2f}",
        f"{1000 * costs.coordinator_cpu / costs.tasks:.2f}",
        f"{1000 * costs.broker_cpu / costs.tasks:.2f}",
        f"{costs.clients / costs.tasks:.0f}",
        f"{costs.start_seconds:.1f}",
        f"{1000 * costs.start_seconds / row.population:.2f}" if row.population else "",
        str(costs.reissued),
    ]


async def rows_of(bench: Bench, options: argparse.Namespace) -> AsyncIterator[Row]:
    parts = {
        "pool": bench.pool(options.clients),
        "sites": bench.sites(options.sites),
        "sleep": bench.sleep(options.workers),
    }
    for name in options.parts or PARTS:
        async for row in parts[name]:
            yield row


async def report(fleet: Fleet, options: argparse.Namespace) -> None:
    bench = Bench(fleet, await fleet.broker(), options.rounds)
    table, remarks = Table("Case", *HEADINGS, box=box.MARKDOWN), []
    async for row in rows_of(bench, options):
        print(f"measured: {row.case}", file=sys.stderr)
        table.add_row(row.case, *figures(row))
        remarks += filter(None, [row.remark])
    Console(width=400).print(table)
    print(*remarks, sep="\n")


def allow_many_connections() -> None:
    """A site's worker has three, and the broker inherits this limit too."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**14)), hard))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--clients", type=int, default=10_000, help="in the larger pool")
    parser.add_argument("--sites", type=int, default=200, help="in the larger federation")
    parser.add_argument("--workers", type=int, default=16, help="to compare with one")
    parser.add_argument("--rounds", type=int, default=4, help="to measure, after the first")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part named {unknown.pop()}")
    if options.clients < 100 or options.sites < 10 or min(options.workers, options.rounds) < 1:
        parser.error("the least is --clients 100 --sites 10 --workers 1 --rounds 1")
    allow_many_connections()
    with tempfile.TemporaryDirectory() as folder:
        fleet = Fleet(Path(folder))
        try:
            asyncio.run(report(fleet, options))
        finally:
            fleet.close()


if __name__ == "__main__":
    main()
