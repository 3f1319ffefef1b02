"""Clients' state at a private site, in a folder and on an S3 server."""

import shutil

import pytest

from fedq._worker import load_site
from fedq_common.errors import RunFailed
from fedq_common.files import blob_of
from fedq_coordinator import engine
from fedq_coordinator.dispatch.leases import Timeouts
from fedq_worker.site.store import SiteStore
from support.s3 import KEYS, s3_server
from support.sites import Site, SiteJob

STATEFUL = {"factory": "noisy", "strategy": {"name": "fed_stc"}, "personal": {"batch_norm": True}}


@pytest.fixture(autouse=True)
def _no_wait_for_other_workers(monkeypatch):
    monkeypatch.setattr(engine, "Timeouts", lambda: Timeouts(refusal=0))


@pytest.fixture
def s3():
    with s3_server() as client:
        yield client


async def test_state_on_s3_outlives_its_worker_and_old_versions_are_pruned(tmp_path, s3):
    site = Site(tmp_path, "north")
    unbroken = await SiteJob(tmp_path / "a", [site], rounds=5, **STATEFUL).run()
    in_folder = [file.name for file in site.states()]
    shutil.rmtree(site.state)
    options = KEYS | {"endpoint": s3.meta.endpoint_url}
    site.change(state="s3://north-fedq/state", state_options=options)

    job = await SiteJob(tmp_path / "b", [site], rounds=2, **STATEFUL).run()
    await job.run("rounds=5")

    assert job.bits == unbroken.bits
    keys = [each["Key"] for each in s3.list_objects_v2(Bucket="north-fedq")["Contents"]]
    assert all(key.startswith("state/runs/") for key in keys)
    # The last commit's, and the one before it, which only a further task could prune.
    assert [key.rpartition("/")[2] for key in keys] == in_folder
    assert [name.partition("-")[0] for name in in_folder] == ["12", "15"]
    assert not site.state.exists()
    assert not (job.out / "model.personal").exists()


@pytest.mark.parametrize("mishap", ["lost", "damaged"])
async def test_missing_state_is_an_error_and_never_zeros(tmp_path, mishap):
    site = Site(tmp_path, "north")
    job = await SiteJob(tmp_path / "job", [site], rounds=1, **STATEFUL).run()
    (file,) = site.states()
    content = file.read_bytes()
    file.unlink() if mishap == "lost" else file.write_bytes(content[:-4] + bytes(4))

    with pytest.raises(RunFailed, match="state of client north is missing from its state store"):
        await job.run("rounds=2")

    file.write_bytes(content)
    assert len((await job.run("rounds=2")).history) == 2


async def test_a_late_task_prunes_nothing_that_a_newer_one_has_written(tmp_path):
    site = Site(tmp_path, "north")
    store, blobs = SiteStore(load_site(site.file)), {}
    for name, steps in {"old": 1, "committed": 2, "rival": 2, "newer": 3}.items():
        (file := tmp_path / name).write_text(name)
        blobs[name] = blob_of(file)
        await store.save_state("run", "../north", steps, blobs[name], file)

    await store.prune("run", "../north", 2, blobs["committed"])

    assert [file.read_text() for file in site.states()] == ["committed", "newer"]
