"""Runs that start while a site is away."""

import pytest

import fedq
from fedq_common.concurrency import race
from fedq_common.errors import InvalidInput, RunFailed
from fedq_coordinator.admission import joining
from fedq_protos.job import Job
from support.cluster import wait_for
from support.processes import until
from support.sites import CLASSES, Site, SiteJob, serving, write_table
from support.thread_host import SiteWorkers

WAITING = {"deadline": 20, "min_clients": 1}


async def test_a_site_that_was_away_joins_once_its_data_fits(tmp_path, url, monkeypatch):
    monkeypatch.setattr(joining, "_ASK_AGAIN_SECONDS", 0.1)
    north, south = Site(tmp_path, "north", lacks=2), Site(tmp_path, "south")
    job = SiteJob(tmp_path / "job", [north, south], rounds=3, round=WAITING | {"deadline": 10})

    def reasons():
        return [each["reason"] for each in job.history[-1].get("left_out", [])]

    async with serving(url, north):
        with pytest.warns(UserWarning, match="site south did not answer.*starting without it"):
            await job.run(broker=url)
        assert reasons() == ["its site has not joined yet"]
        assert job.history[-1]["missing_sites"] == ["south"]
        with pytest.raises(InvalidInput, match="south has not joined"):
            await job.change(rounds=10_000, round={}).run("round={deadline=20}", broker=url)

        async with serving(url, south):
            resumed = job.run("round.deadline=60", broker=url)
            await race(resumed, until(lambda: f"class '{CLASSES[2]}'" in reasons()[0]))
        for split in ("train", "test"):
            x, y = getattr(south, split)
            write_table(south.folder / f"{split}.csv", x, y % 2)
        async with serving(url, south):
            await race(job.run("round.deadline=60", broker=url), until(lambda: not reasons()))

    joined = next(each for each in job.history if "left_out" not in each)
    assert joined["clients"] == ["north", "south"]
    assert joined["examples"] == len(north.train[0]) + len(south.train[0])


async def test_a_run_whose_sites_are_all_away_fails_by_name(tmp_path, url):
    sites = [Site(tmp_path, "north"), Site(tmp_path, "south")]
    job = SiteJob(tmp_path / "job", sites, round={"deadline": 1, "min_clients": 1})

    with pytest.raises(RunFailed, match=r"site north, south did not answer within round.deadline"):
        await job.run(broker=url)


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ({"round": {"deadline": 5}}, "min_clients is not set"),
        ({"round": WAITING | {"min_clients": 3}}, "do not make up round.min_clients"),
        ({"privacy": {"epsilon": 1.0, "max_grad_norm": 1.0}}, r"noise of \[privacy\]"),
        ({"train": {"batch_size": [1, 2, 3]}}, "train.batch_size"),
    ],
)
def test_a_job_that_needs_the_absent_site_says_why(tables, reason):
    data = {"sites": ["north", "south", "east"], "dataset": "pets"}
    job = Job(**{"rounds": 1, "model": {"file": "m"}, "data": data, "round": WAITING} | tables)

    with pytest.raises(RunFailed, match=f"site east did not answer.*{reason}"):
        joining.require_start_without(job, ["east"], clients=2)


def test_a_submitted_run_starts_without_a_site_and_a_resume_changes_its_waiting(
    tmp_path, thread_host, monkeypatch
):
    sites, workers = [Site(tmp_path, "north"), Site(tmp_path, "south")], SiteWorkers(monkeypatch)
    job = SiteJob(tmp_path / "job", sites, rounds=10_000, round=WAITING | {"deadline": 10})

    with fedq.connect(sites=[site.file for site in sites]) as fed:
        workers.stop(sites[1])
        with pytest.warns(UserWarning, match="starting without it"):
            run = fed.submit(job.file)
        assert wait_for(lambda: run.history)[0]["clients"] == ["north"]
        workers.restart(sites[1])
        wait_for(lambda: run.history[-1]["clients"] == ["north", "south"])
        run.stop()

        workers.stop(sites[1])
        with pytest.raises(InvalidInput, match="min_clients is 3"):
            run.resume(min_clients=3)
        run.resume(deadline=0.5, min_clients=0)
        with pytest.raises(RunFailed, match="south"):
            run.wait()
