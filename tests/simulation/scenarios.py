"""The jobs that are simulated. Each model takes several chunks, and each client keeps state."""

from torch import nn

from support.jobs import Job
from support.sites import Site, SiteJob, pin_keys

ROUNDS = 6
_MODEL = {"factory": "simulation.scenarios:wide", "form": "recipe"}


def wide(width=5000):
    return nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 3))


def pool(folder):
    tables = {"strategy": "scaffold", "round": {"fraction": 0.75}, "data": {"test": "test.npz"}}
    train = {"optimizer": {"name": "sgd", "lr": 0.001}}
    return Job(folder, [9, 12, 5, 8], rounds=ROUNDS, model=_MODEL, train=train, **tables)


def compressed(folder):
    return pool(folder).change(strategy="fed_stc")


def sites_in(folder, names, **keys):
    folder.mkdir(exist_ok=True)
    return [Site(folder, name, policy={"allow": [_MODEL["factory"]]}, **keys) for name in names]


def two_sites(folder):
    train = {"optimizer": "adam", "keep_optimizer_state": True}
    sites = sites_in(folder, ["north", "south"])
    return SiteJob(folder / "job", sites, rounds=ROUNDS, model=_MODEL, train=train)


def masked(folder, names=("north", "south", "east"), **tables):
    train = {"optimizer": "adam", "keep_optimizer_state": True}
    sites = pin_keys(sites_in(folder, names))
    tables = {"rounds": 3, "model": _MODEL, "train": train, "secure_aggregation": True} | tables
    return SiteJob(folder / "job", sites, **tables)


SCENARIOS = [pool, two_sites, compressed, masked]
