"""What a small model's round costs on a line with a long delay, in virtual time."""

import pytest

from simulation.world import Reference, simulated
from support.jobs import Job
from support.sites import Site, SiteJob

ONE_WAY = 0.1


def pool(folder):
    return Job(folder, sizes=[8], rounds=5, data={"test": "test.npz"})


def private(folder):
    return SiteJob(folder / "job", [Site(folder, "north")], rounds=5)


@pytest.mark.parametrize(("job", "most"), [(pool, 4), (private, 7)])
def test_a_round_with_scoring_takes_few_round_trips(tmp_path, job, most):
    reference = Reference(job(tmp_path))

    with simulated(reference, 0, workers=1) as (world, run):
        for worker in world.workers:
            worker.line.latency, worker.line.compute_seconds = ONE_WAY, {"train": 0, "evaluate": 0}
        run()

    assert reference.job.bits == reference.bits
    assert round(reference.job.history[-1]["seconds"] / (2 * ONE_WAY)) <= most
