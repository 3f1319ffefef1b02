"""Beside the code of 017b84e itself, taken from the repository's history."""

import io
import os
import subprocess
import sys
import tarfile

import pytest

from fedq._budget import budget
from formats.job import variants
from support.jobs import Job
from support.privacy import NOISY
from support.processes import TESTS
from support.sites import CLASSES, Site, SiteJob

RELEASE = "017b84e"
FOLDERS = ["sdk", "coordinator", "worker", "common", "protos"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The variable that makes a process run that code."""
    folder, command = tmp_path_factory.mktemp("released"), ["git", "archive", RELEASE, *FOLDERS]
    archive = subprocess.run(command, cwd=TESTS.parent, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": os.pathsep.join(map(str, [*(folder / f for f in FOLDERS), TESTS]))}


async def test_every_reference_job_gives_the_same_bits(tmp_path, fleet, released):
    program = [sys.executable, variants.__file__]
    then = fleet.start(str(tmp_path / "then"), program=program, **released)
    now = fleet.start(str(tmp_path / "now"), program=program)

    await then.succeeds()
    await now.succeeds()

    for name in variants.VARIANTS:
        old, new = (tmp_path / each / name / "model.safetensors" for each in ("then", "now"))
        assert old.read_bytes() == new.read_bytes(), name


@pytest.mark.parametrize("older", ["workers", "coordinator"])
async def test_old_and_new_processes_work_together(tmp_path, url, fleet, released, older):
    async def run(job):
        if older == "coordinator":
            await fleet.run(job, f"--broker={url}", **released).succeeds()
        else:
            await job.run(broker=url)

    def pooled(name):
        tables = {"strategy": "scaffold", "data": {"test": "test.npz"}}
        return Job(tmp_path / name, factory="noisy", model={"form": "recipe"}, **tables)

    site = Site(tmp_path, "north")
    site.pets |= {"classes": CLASSES, "privacy_limit": 50.0}
    private = SiteJob(
        tmp_path / "private", [site.change()], privacy=NOISY | {"metric_epsilon": 2.0}
    )
    variables = released if older == "workers" else {}
    worker = fleet.worker(url, **variables)
    fleet.worker(url, f"--config={site.file}", **variables)

    await run(mixed := pooled("mixed"))
    await run(private)

    assert ("tier" in await worker.logs("ready")) == (older == "coordinator")
    assert mixed.bits == (await pooled("alone").run()).bits
    assert [("test_loss" in each, each["epsilon"] > 0) for each in private.history] == [(1, 1)] * 2
    assert "reserved" not in budget(site.file)


async def test_an_old_service_gets_no_job_that_a_limit_rules_out(tmp_path, url, fleet, released):
    site = Site(tmp_path, "north")
    site.pets |= {"classes": CLASSES, "privacy_limit": 50.0}
    job = SiteJob(tmp_path / "job", [site.change()], privacy=NOISY)
    options = "--state", tmp_path / "state", "--site=north"
    fleet.start("coordinator", *options, FEDQ_BROKER=url, **released)
    fleet.worker(url, f"--config={site.file}")

    submit = fleet.start("submit", job.file, FEDQ_BROKER=url)

    assert await submit.status() == 2
    assert "its scores must be noised" in submit.stderr
    assert not list(site.state.glob("privacy/ledgers/*/*"))


async def test_an_old_worker_refuses_what_it_would_not_reset(tmp_path, url, fleet, released):
    job = Job(tmp_path, model={"factory": "support.faulty:Remembering", "form": "recipe"})
    fleet.worker(url, "--allow=support.faulty:Remembering", **released)

    run = fleet.run(job, f"--broker={url}")

    assert await run.status() != 0
    assert "model_state" in run.stderr
    assert not job.history


async def test_an_old_worker_refuses_a_new_feature_by_name(tmp_path, url, fleet, released):
    job = Job(tmp_path, model={"form": "recipe"}, train={"step": "support.own:plain_step"})
    fleet.worker(url, "--allow=support.own:plain_step", **released)

    run = fleet.run(job, f"--broker={url}")

    assert await run.status() != 0
    assert "train.step" in run.stderr
    assert not job.history
