"""An example, in a copy of its folder."""

import json
import runpy
import shutil
from pathlib import Path

from fedq._run.command import run_job
from fedq._run.job_file import load_job
from fedq._run.local_cluster import ClusterSettings

EXAMPLES = Path(__file__).parents[2] / "examples"


class Example:
    def __init__(self, name, parent, file="job.toml"):
        leftovers = shutil.ignore_patterns("runs", "state")
        self.folder = Path(shutil.copytree(EXAMPLES / name, parent / name, ignore=leftovers))
        self.file, self.out = self.folder / file, self.folder / "out"
        if (self.folder / "prepare.py").exists():
            runpy.run_path(self.folder / "prepare.py")

    async def run(self, *overrides, broker=None):
        cluster = ClusterSettings(broker, None, "auto" if broker else "cpu", "warning")
        await run_job(load_job(self.file, list(overrides)), self.file, self.out, cluster)

    @property
    def history(self):
        return [json.loads(line) for line in (self.out / "history.jsonl").read_text().splitlines()]
