import asyncio

import pytest

from support.guarded import Guarded


@pytest.fixture(scope="session")
def lasting_broker(tmp_path_factory):
    broker = asyncio.run(Guarded(tmp_path_factory.mktemp("guarded")).start())
    yield broker
    broker.stop()


@pytest.fixture
def broker(lasting_broker):
    yield lasting_broker
    lasting_broker.remove_everybody()
