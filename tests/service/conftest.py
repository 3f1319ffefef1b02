import asyncio
from contextlib import closing
from typing import NamedTuple

import pytest
import torch
from torch import nn

import fedq
from support import zoo
from support.cluster import Cluster
from support.learning import QUIET, records
from support.sites import Site


@pytest.fixture(scope="session")
def north(tmp_path_factory):
    return Site(tmp_path_factory.mktemp("sites"), "north")


@pytest.fixture(scope="session")
def cluster(shared_broker, north, tmp_path_factory):
    cluster = Cluster(shared_broker, tmp_path_factory.mktemp("cluster"), north)
    with closing(cluster.fleet):
        yield asyncio.run(cluster.start())


@pytest.fixture(scope="session")
def ada(cluster):
    with cluster.connect("ada") as connection:
        yield connection


@pytest.fixture(scope="session")
def embedded_state(tmp_path_factory):
    return tmp_path_factory.mktemp("embedded")


@pytest.fixture(scope="session")
def embedded(north, embedded_state):
    with fedq.connect(state=embedded_state, device="cpu", sites=[north.file], timeout=120) as fed:
        yield fed


@pytest.fixture(params=["embedded", "ada"], ids=["embedded", "remote"], scope="session")
def fed(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def state(fed, request):
    """The folder of the service behind `fed`."""
    if fed.user == "ada":
        return request.getfixturevalue("cluster").state
    return request.getfixturevalue("embedded_state")


class Stored(NamedTuple):
    module: nn.Module
    ref: fedq.Reference


@pytest.fixture(scope="session")
def store():
    """A model of the zoo on a service. Each is traced once, since that takes a second."""
    stored = {}

    def store(fed, factory="mlp"):
        if (fed, factory) not in stored:
            torch.manual_seed(1)
            module = getattr(zoo, factory)()
            learner = fed.RemoteLearner(module, fed.RemoteDataset(records()), **QUIET)
            stored[fed, factory] = Stored(module, learner.model_ref)
        return stored[fed, factory]

    return store
