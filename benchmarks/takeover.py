"""How long after a worker is killed another has started its task, through a real RabbitMQ.

python benchmarks/takeover.py [--kills 10]
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from support.jobs import PuppetJob
from support.processes import Fleet, until


async def takeover_seconds(fleet: Fleet, url: str, folder: Path) -> float:
    job = PuppetJob(folder, sizes=[8], rounds=1)
    job.tell(0, "wait", once=True)
    workers = {worker.pid: worker for worker in await fleet.workers(url, 2)}
    run = fleet.run(job, "--broker", url)
    ((holder, _),) = await until(lambda: job.steps(0))

    killed_at = time.time()
    workers.pop(holder).kill()
    (heir,) = workers.values()
    started = await heir.logs("task started")

    await run.succeeds()
    heir.kill()
    return datetime.fromisoformat(started["timestamp"]).timestamp() - killed_at


async def measure(fleet: Fleet, kills: int) -> list[float]:
    url = (await fleet.broker()).url
    return [await takeover_seconds(fleet, url, fleet.folder / str(kill)) for kill in range(kills)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=10)
    with tempfile.TemporaryDirectory() as folder:
        fleet = Fleet(Path(folder))
        try:
            delays = asyncio.run(measure(fleet, parser.parse_args().kills))
        finally:
            fleet.close()
    median, worst = 1000 * statistics.median(delays), 1000 * max(delays)
    print(f"{len(delays)} kills: median {median:.0f} ms, worst {worst:.0f} ms")


if __name__ == "__main__":
    main()
