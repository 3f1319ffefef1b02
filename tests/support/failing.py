"""Fixtures for jobs that are to be refused."""

import pytest

from fedq._run import command
from fedq_common.errors import FedqError, with_notes
from fedq_coordinator import engine
from fedq_coordinator.dispatch.leases import Timeouts


@pytest.fixture
def failure(tmp_path):
    """The message with which a job is refused, or fails."""

    async def fail(job, *overrides, **options):
        with pytest.raises(FedqError) as failed:
            await job.run(*overrides, **options)
        return with_notes(failed.value).replace(str(tmp_path), "")

    return fail


@pytest.fixture(autouse=True)
def _refusals_are_final(monkeypatch):
    for module in (engine, command):
        monkeypatch.setattr(module, "Timeouts", lambda: Timeouts(refusal=0))
