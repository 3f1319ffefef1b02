"""Private sites, each in a folder of its own, and jobs on them."""

import csv
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np

from fedq._audit import public_key_of
from fedq._worker import load_site
from fedq_common.concurrency import task_group
from fedq_common.transport.rabbit import RabbitTransport
from fedq_worker.worker import Worker
from support.jobs import Job, as_toml, examples, trusting

FEATURES = ["a", "b", "c", "d", "e", "f"]
CLASSES = ["cat", "dog", "owl"]


def write_table(path, x, y, order=(*FEATURES, "animal")):
    with path.open("w", newline="") as file:
        table = csv.DictWriter(file, order, extrasaction="ignore")
        table.writeheader()
        for row, label in zip(x.tolist(), y, strict=True):
            table.writerow(dict(zip(FEATURES, row, strict=True), animal=CLASSES[label]))


class Site:
    """Has the dataset `pets`. `lacks` is a class that it has never seen."""

    def __init__(self, parent, name, rows=24, lacks=None, order=(*FEATURES, "animal"), **keys):
        self.name, self.folder = name, parent / name
        self.folder.mkdir()
        self.file, self.state = self.folder / "site.toml", self.folder / "state"
        for split, size in {"train": rows, "test": rows // 2}.items():
            x, y = examples(size, seed=sum(f"{name}{split}".encode()))
            kept = np.flatnonzero(y != lacks)
            setattr(self, split, (x[kept], y[kept]))
            write_table(self.folder / f"{split}.csv", x[kept], y[kept], order)
        self.pets = {"train": "train.csv", "test": "test.csv", "label": "animal"}
        allow = [f"support.zoo:{factory}" for factory in ("mlp", "noisy", "Puppet")]
        self.keys = {"name": name, "datasets": {"pets": self.pets}, "policy": {"allow": allow}}
        self.change(**keys)

    def change(self, **keys):
        self.keys |= keys
        self.file.write_text("".join(f"{k} = {as_toml(v)}\n" for k, v in self.keys.items()))
        return self

    def states(self):
        return sorted(self.state.glob("runs/*/*/*"))


class SiteJob(Job):
    def __init__(self, folder, sites, factory="mlp", **tables):
        super().__init__(folder, [], factory)
        self.sites = sites
        self.tables["data"] = {"sites": [site.name for site in sites], "dataset": "pets"}
        self.change(**tables)

    async def run(self, *overrides, broker=None, **options):
        """Without a broker, the sites' workers start with it."""
        files = [] if broker else [site.file for site in self.sites]
        return await super().run(*overrides, broker=broker, sites=files, **options)


def pin_keys(sites, **settings):
    """Give each site a key, and the others' public ones."""
    keys = {each.name: public_key_of(each.change(key="site.key").file) for each in sites}
    for site in sites:
        peers = {name: key for name, key in keys.items() if name != site.name}
        site.change(secure_aggregation={"min_sites": 3, "peers": peers} | settings)
    return sites


@asynccontextmanager
async def serving(url, site):
    """A worker of the site, in this process."""
    worker = Worker(RabbitTransport(url), replace(trusting("cpu"), site=load_site(site.file)))
    async with task_group() as group:
        group.create_task(worker.serve())
        await worker.warm.wait()
        yield
        worker.drain()
