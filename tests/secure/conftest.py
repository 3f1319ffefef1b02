import pytest

from fedq_coordinator import engine
from fedq_coordinator.dispatch.leases import Timeouts
from support.sites import Site, SiteJob, pin_keys


@pytest.fixture(autouse=True)
def _in_one_process(with_workers, monkeypatch):
    monkeypatch.setattr(engine, "Timeouts", lambda: Timeouts(refusal=0))


@pytest.fixture
def sites(tmp_path):
    sizes = {"north": 24, "south": 40, "east": 16}
    return pin_keys([Site(tmp_path, k, rows) for k, rows in sizes.items()], required=False)


@pytest.fixture
def both(tmp_path, sites):
    """The same job, plain and masked."""

    async def run(**tables):
        plain = await SiteJob(tmp_path / "plain", sites, **tables).run()
        masked = SiteJob(tmp_path / "masked", sites, secure_aggregation=True, **tables)
        return plain, await masked.run()

    return run
