"""Large blobs through a shared folder or bucket, and through the broker when that fails."""

import asyncio
import errno
import os
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from fedq._run.command import run_job
from fedq._run.job_file import load_job
from fedq._run.local_cluster import ClusterSettings
from fedq_common.blob_store import open_blob_store
from fedq_common.blob_store.folder import FolderNamespace
from fedq_common.concurrency import race
from fedq_common.errors import InvalidInput
from fedq_common.transport import rabbit
from fedq_coordinator.dispatch import blob_store
from fedq_worker.worker import Worker
from support.jobs import BallastJob, trusting
from support.processes import until
from support.s3 import KEYS, s3_server

MODEL_BYTES = 10_000_000


@pytest.fixture
def job(tmp_path):
    return BallastJob(tmp_path, MODEL_BYTES // 10**6, rounds=2)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "shared"


@pytest.fixture
def bucket(monkeypatch):
    with s3_server() as client:
        for name, value in {**KEYS, "endpoint": client.meta.endpoint_url}.items():
            monkeypatch.setenv(f"AWS_{name.upper()}", value)
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
        yield client


@pytest.fixture
def published(monkeypatch):
    """The size of each message that this process sends to the broker."""
    sizes, publish = [], rabbit.RabbitLink._publish

    def counting(link, channel, exchange, key, message):
        sizes.append(len(message.body))
        return publish(link, channel, exchange, key, message)

    monkeypatch.setattr(rabbit.RabbitLink, "_publish", counting)
    return sizes


def coordinate(job, url, place):
    cluster = ClusterSettings(url, None, "auto", "warning", blob_store=place and str(place))
    return run_job(load_job(job.file, []), job.file, job.out, cluster)


async def train(job, url, ours, theirs):
    """With the coordinator's store, and the worker's. Returns the warnings."""
    transport = rabbit.RabbitTransport(url, await open_blob_store(theirs and str(theirs)))
    with capture_logs() as logs:
        await race(coordinate(job, url, ours), Worker(transport, trusting("cpu")).serve())
    return [each for each in logs if each["log_level"] == "warning"]


@pytest.mark.parametrize("can_link", [True, False], ids=["one file system", "two"])
async def test_only_references_cross_the_broker(job, url, folder, published, monkeypatch, can_link):
    def across_devices(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    if not can_link:
        monkeypatch.setattr(Path, "hardlink_to", across_devices)

    assert await train(job, url, folder, folder) == []

    assert job.is_exact()
    assert sum(published) < MODEL_BYTES / 100
    assert job.history[1]["bytes_up"] == 2 * job.history[1]["bytes_down"] > 2 * MODEL_BYTES - 100
    assert list(folder.iterdir()) == []


async def test_a_bucket_serves_as_well(job, url, bucket, published):
    assert await train(job, url, "s3://north-fedq/blobs", "s3://north-fedq/blobs") == []

    assert job.is_exact()
    assert sum(published) < MODEL_BYTES / 100
    assert bucket.list_objects_v2(Bucket="north-fedq")["KeyCount"] == 0


@pytest.mark.parametrize(("ours", "theirs"), [("a", None), (None, "a"), ("a", "b")])
async def test_without_one_store_for_both_the_broker_carries_all(job, url, tmp_path, ours, theirs):
    warnings = await train(job, url, ours and tmp_path / ours, theirs and tmp_path / theirs)

    assert job.is_exact()
    expected = {"it is not the store that the coordinator uses"} if theirs == "b" else set()
    assert {each["reason"] for each in warnings} == expected


@pytest.mark.parametrize("direction", ["down", "up"])
@pytest.mark.parametrize("fault", ["full", "lost", "cut short", "altered"])
async def test_a_store_that_fails_costs_only_time(job, url, folder, monkeypatch, fault, direction):
    put = FolderNamespace.put

    async def faulty_put(namespace, name, file):
        if name.endswith(".update") != (direction == "up"):
            return await put(namespace, name, file)
        if fault == "full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if fault != "lost":
            content = file.read_bytes()[:-4] + (b"" if fault == "cut short" else b"oops")
            (namespace._folder / name).write_bytes(content)
        return None

    monkeypatch.setattr(FolderNamespace, "put", faulty_put)

    warnings = await train(job, url, folder, folder)

    assert job.is_exact()
    assert any("the blob store failed" in each["event"] for each in warnings)


async def test_a_task_loses_its_update_to_the_store_only_once(job, url, folder, monkeypatch):
    get = FolderNamespace.get

    async def unreadable_updates(namespace, name, size, file):
        if name.endswith(".update"):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        await get(namespace, name, size, file)

    monkeypatch.setattr(FolderNamespace, "get", unreadable_updates)
    monkeypatch.setattr(
        blob_store, "_REST_SECONDS", 0
    )  # As if each task took longer than the rest.

    await train(job, url, folder, folder)

    assert job.is_exact()


async def test_a_slow_store_is_waited_for(job, url, folder, published, monkeypatch):
    put, asked_again = FolderNamespace.put, asyncio.Event()

    async def slow_put(namespace, name, file):
        questions = len(published)
        await until(lambda: asked_again.is_set() or len(published) > questions + 10)
        asked_again.set()
        await put(namespace, name, file)

    monkeypatch.setattr(FolderNamespace, "put", slow_put)
    monkeypatch.setattr("fedq_coordinator.dispatch.publisher._STORING_SECONDS", 0.01)

    assert await train(job, url, folder, folder) == []
    assert sum(published) < MODEL_BYTES / 100


async def test_what_a_crash_left_is_swept_away(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(blob_store, "_SWEEP_SECONDS", 0.01)
    ours = blob_store.BlobStoreClient((await open_blob_store(str(folder)))("inbox"))
    await ours.open()
    (weights := tmp_path / "weights").touch()
    stocked = await ours.put(weights)
    for name in ("open-task.worker.update", "closed-task.worker.update", "old-weights"):
        (folder / "inbox" / name).touch()

    def names():
        return {path.name for path in (folder / "inbox").iterdir()}

    await race(ours.keep_tidy({"open-task"}), until(lambda: len(names()) == 3))

    assert names() == {"open", stocked, "open-task.worker.update"}


async def test_a_killed_coordinator_resumes_through_the_store(tmp_path, url, folder, fleet):
    job = BallastJob(tmp_path, 10, rounds=6)
    fleet.worker(url, FEDQ_BLOB_STORE=str(folder))
    first = fleet.run(job, "--broker", url, "--blob-store", folder)
    await until(lambda: job.history)
    first.kill()

    await fleet.run(job, "--broker", url, "--blob-store", folder).succeeds()

    assert job.is_exact()
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("job.toml", "File exists"),
        ("s3://no-such-bucket", "no-such-bucket"),
        ("s3://key:secret@north-fedq", "with keys in AWS_"),
        ("memory:///", "give a folder or s3://"),
    ],
)
async def test_an_unusable_store_is_refused_at_the_start(job, url, bucket, place, cause):
    with pytest.raises(InvalidInput, match=f"cannot use the blob store: .*{cause}") as refusal:
        await coordinate(job, url, place if "://" in place else job.folder / place)

    assert "secret" not in str(refusal.value)


async def test_a_store_needs_a_broker(job, folder):
    with pytest.raises(InvalidInput, match="add --broker"):
        await coordinate(job, None, folder)
