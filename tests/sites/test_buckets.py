"""Stores that are much like S3: a real SeaweedFS, and moto with the habits of others."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from moto.s3.responses import S3Response

from fedq._budget import budget
from fedq._doctor.site import examine_site
from fedq._worker import load_site
from fedq_common.blob_store import open_blob_store
from fedq_common.errors import InvalidInput
from fedq_common.object_store import create_once
from fedq_worker.site.store import connect
from fedq_worker.trainer_protocol import StoreAddress
from support.privacy import NOISY
from support.s3 import KEYS, s3_server, seaweed_server
from support.sites import CLASSES, Site, SiteJob

PLACE = "s3://north-fedq/state"
with_seaweed = pytest.mark.xdist_group("seaweed")


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    with seaweed_server(tmp_path_factory.mktemp("seaweed")) as options:
        yield options


@pytest.fixture
def moto():
    with s3_server() as client:
        yield KEYS | {"endpoint": client.meta.endpoint_url}


def limited_site(folder, options):
    site = Site(folder, "north", state=PLACE, state_options=options)
    site.pets |= {"classes": CLASSES, "privacy_limit": 50.0}
    return site.change()


def private_job(folder, site):
    train = {"optimizer": "adam", "keep_optimizer_state": True}
    return SiteJob(folder / "job", [site], privacy=NOISY | {"metric_epsilon": 2.0}, train=train)


@with_seaweed
async def test_a_private_run_keeps_its_ledger_and_state_on_seaweedfs(tmp_path, seaweed):
    site = limited_site(tmp_path, seaweed | {"timeout": "90s", "AWS_CONNECT_TIMEOUT": "9s"})

    job = await private_job(tmp_path, site).run()

    findings = {each.subject: each for each in examine_site(load_site(site.file), site.file)}
    assert {each.verdict for each in findings.values()} == {"ok"}
    assert len(job.history) == 2
    await private_job(tmp_path / "north", site.change(state="state", state_options={})).run()
    assert findings["privacy"].found in budget(site.file)


@with_seaweed
@pytest.mark.slow
def test_of_writers_that_race_on_seaweedfs_one_wins(seaweed):
    store, together = connect(StoreAddress(place=PLACE, options=seaweed)), threading.Barrier(6)

    def write(content):
        return [(together.wait(), create_once(store, f"race/{n}", content))[1] for n in range(3)]

    with ThreadPoolExecutor(6) as writers:
        first, *others = writers.map(write, [bytes([each]) for each in range(6)])

    assert others == [first] * 5


@with_seaweed
async def test_a_blob_of_several_parts_goes_through_seaweedfs(tmp_path, seaweed, monkeypatch):
    for key, value in (seaweed | {"allow_http": "true"}).items():
        monkeypatch.setenv(f"AWS_{key.upper()}", value)
    namespace = (await open_blob_store("s3://north-fedq/blobs"))("inbox")
    (sent := tmp_path / "sent").write_bytes(os.urandom(17 * 2**20 + 3))

    await namespace.put("blob", sent)
    await namespace.get("blob", sent.stat().st_size, tmp_path / "back")
    await namespace.close()

    assert (tmp_path / "back").read_bytes() == sent.read_bytes()
    assert await namespace.names() == []


def before_each_put(monkeypatch, habit):
    put = S3Response.put_object
    monkeypatch.setattr(S3Response, "put_object", lambda self: habit(self) or put(self))


async def test_a_store_that_ignores_conditions_may_keep_no_ledger(tmp_path, moto, monkeypatch):
    def ignore_the_condition(request):
        request.headers = type(request.headers)(
            dict(request.headers.environ, HTTP_IF_NONE_MATCH="")
        )

    before_each_put(monkeypatch, ignore_the_condition)
    site = limited_site(tmp_path, moto)

    with pytest.raises(InvalidInput, match="lets one write replace another"):
        await private_job(tmp_path, site).run()
    assert "problem" in [each.verdict for each in examine_site(load_site(site.file), site.file)]


def test_a_conflict_with_a_write_that_never_lands_is_tried_again(moto, monkeypatch):
    conflicts = [(409, {}, "<Error><Code>ConditionalRequestConflict</Code></Error>")] * 2
    before_each_put(monkeypatch, lambda request: conflicts and conflicts.pop())

    assert create_once(connect(StoreAddress(place=PLACE, options=moto)), "key", b"a") == b"a"
    assert not conflicts
