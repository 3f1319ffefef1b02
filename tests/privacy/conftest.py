import pytest

from fedq_coordinator import engine
from fedq_coordinator.dispatch.leases import Timeouts


@pytest.fixture(autouse=True)
def _no_wait_for_other_workers(monkeypatch):
    monkeypatch.setattr(engine, "Timeouts", lambda: Timeouts(refusal=0))
