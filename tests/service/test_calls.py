"""The service's side of a call, driven by hand on the in-process transport."""

import asyncio
import hashlib
import json
import os
import secrets
import sqlite3
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save

import fedq
from fedq._api import run as following
from fedq._api.service_client import error_in
from fedq_common.transport.memory import MemoryTransport
from fedq_coordinator.service import exports, service, transfers
from fedq_coordinator.service.service import ServiceSettings, serve
from fedq_protos import service as calls
from fedq_protos.names import Blob
from fedq_protos.wire import Message, decode, encode
from support.processes import until

ANSWERS = [
    kind for kind in vars(calls).values() if isinstance(kind, type) and issubclass(kind, Message)
]


def blob_of(content):
    return Blob(sha256=hashlib.sha256(content).hexdigest(), size=len(content))


class Harness:
    def __init__(self, state):
        self.state, self.transport, self.serving = state, MemoryTransport(), None

    async def start(self):
        self.serving = asyncio.create_task(serve(self.transport, ServiceSettings(self.state)))
        await until(lambda: self.transport.is_served or self.serving.done())
        if self.serving.done():
            self.serving.result()

    async def stop(self):
        self.serving.cancel()
        await asyncio.gather(self.serving, return_exceptions=True)

    async def call(self, kind, user="ada", /, **fields):
        defaults = {"id": secrets.token_hex(8), "transfer": "one", "name": "", "description": ""}
        body = encode(kind(**defaults | fields))
        while True:
            self.transport.user = user
            answer = decode(await (await self.transport.caller_link()).call(body, 60), *ANSWERS)
            if isinstance(answer, calls.Refusal):
                raise error_in(answer)
            if not isinstance(answer, calls.Pending):
                return answer

    async def upload(self, content, user="ada"):
        if (await self.call(calls.Offer, user, blobs=[blob := blob_of(content)])).blobs:
            await self.call(calls.Put, user, blob=blob, position=0, data=content)
        return blob

    async def datasets(self):
        return (await self.call(calls.ListAll, kind="datasets")).datasets


@pytest.fixture
async def harness(tmp_path):
    harness = Harness(tmp_path / "state")
    await harness.start()
    yield harness
    await harness.stop()


TABLE = save({"x": torch.arange(4.0)[:, None], "y": torch.arange(4)})


async def test_a_call_sent_again_takes_effect_once_even_across_a_restart(harness):
    blob = await harness.upload(TABLE)

    def keep():
        return harness.call(calls.KeepDataset, id="same", blob=blob)

    first, twin = await asyncio.gather(keep(), keep())
    await harness.call(calls.EndTransfer)
    await harness.stop()
    await harness.start()

    assert [first] == [twin] == [await keep()] == await harness.datasets()
    await harness.call(calls.Delete, kind="data", identifier=first.identifier)
    await keep()
    assert await harness.datasets() == []
    with pytest.raises(fedq.NotFound):  # Another user's id is another call.
        await harness.call(calls.KeepDataset, "bob", id="same", blob=blob)


async def test_an_upload_goes_on_after_a_restart_and_is_sent_only_once(harness):
    await harness.call(calls.Offer, blobs=[blob := blob_of(TABLE)])
    await harness.call(calls.Put, blob=blob, position=50, data=TABLE[50:])
    with pytest.raises(fedq.InvalidInput, match="incomplete or damaged"):
        await harness.call(calls.KeepDataset, blob=blob)
    assert not list((harness.state / "library").iterdir())

    await harness.stop()
    await harness.start()
    await harness.call(calls.Put, blob=blob, position=0, data=TABLE[:50])
    await harness.call(calls.KeepDataset, blob=blob)

    assert not (await harness.call(calls.Offer, transfer="two", blobs=[blob])).blobs


async def test_forsaken_uploads_and_half_made_folders_are_removed(harness):
    await harness.upload(TABLE)
    (folder,) = (harness.state / "transfers").iterdir()
    await harness.stop()
    os.utime(folder, (folder.stat().st_mtime - transfers.ABANDONED_SECONDS - 1,) * 2)
    (stray := harness.state / "library" / "unlisted").mkdir()

    await harness.start()

    await until(lambda: not folder.exists() and not stray.exists())


async def test_not_even_its_uploader_gets_limited_data_back_by_its_hash(harness):
    await harness.call(
        calls.KeepDataset, blob=(blob := await harness.upload(TABLE)), privacy_limit=1
    )

    assert (await harness.call(calls.Offer, transfer="two", blobs=[blob])).blobs
    with pytest.raises(fedq.NotFound):
        await harness.call(calls.Get, transfer="two", blob=blob, position=0)


async def test_knowing_a_hash_gives_no_access(harness):
    blob = await harness.upload(TABLE)
    await harness.call(calls.KeepDataset, blob=blob)
    plan = {
        "job": {"rounds": 1, "model": {"file": "m"}, "data": {"dataset": "d", "clients": 1}},
        "sources": {},
        "blueprint": {
            "form": {"kind": "recipe", "factory": {"name": "a:b"}, "args": {}},
            "frozen": None,
            "loss": "l2",
            "casting": {"inputs": {}, "floats": "float32"},
        },
        "parameters": [],
        "aliases": {},
        "clients": {"0": {"source": {"kind": "uploaded", "blob": dict(blob)}, "rows": 4}},
        "held_out": {},
    }

    async def start(user, **changes):
        head = {"round": 0, "weights": dict(await harness.upload(b"weights", user))}
        content = json.dumps({"plan": plan | changes, "head": head}).encode()
        await harness.call(calls.StartTraining, user, start=await harness.upload(content, user))

    with pytest.raises(fedq.NotFound, match="not one that you have uploaded"):
        await start("bob")
    for attempt in (calls.KeepDataset, calls.Get):
        with pytest.raises(fedq.NotFound):
            await harness.call(attempt, "bob", blob=blob, position=0)
    assert (await harness.call(calls.Offer, "bob", blobs=[blob])).blobs
    with pytest.raises(fedq.InvalidInput, match="about its clients"):
        await start("ada", clients={"../0": plan["clients"]["0"]})
    await start("ada")
    (run,) = (await harness.call(calls.ListAll, kind="runs")).runs

    async def has_failed():  # Its weights are no tensors, which ends it and nothing else.
        return (await harness.call(calls.GetStatus, run=run.identifier)).run.state == "failed"

    await until(has_failed)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"not tensors", "cannot be read"),
        (save({"y": torch.ones(2)}), "needs inputs"),
        (save({"x": torch.ones(2), "y": torch.ones(3)}), "differ in their number of rows"),
    ],
    ids=["garbage", "no inputs", "uneven"],
)
async def test_an_upload_that_is_no_dataset_is_refused(harness, content, message):
    with pytest.raises(fedq.InvalidInput, match=message):
        await harness.call(calls.KeepDataset, blob=await harness.upload(content))


async def test_what_cannot_fit_is_refused_before_it_is_sent(harness):
    with pytest.raises(fedq.InvalidInput, match="the service's disk"):
        await harness.call(calls.Offer, blobs=[Blob(sha256="a" * 64, size=2**62)])
    blob = await harness.upload(TABLE)
    with pytest.raises(fedq.InvalidInput, match="outside the blob"):
        await harness.call(calls.Put, blob=blob, position=blob.size, data=b"x")


async def test_a_long_listing_comes_in_pages(harness, monkeypatch):
    monkeypatch.setattr(exports, "_PAGE_BYTES", 1)
    blob, loop = await harness.upload(TABLE), asyncio.get_running_loop()
    kept = [await harness.call(calls.KeepDataset, blob=blob) for _ in range(3)]

    def call(page, _kind):
        asking = harness.call(calls.ListAll, kind=page.kind, skip=page.skip)
        return asyncio.run_coroutine_threadsafe(asking, loop).result()

    assert len(await harness.datasets()) == 1
    assert (
        await asyncio.to_thread(following.list_all, SimpleNamespace(call=call), "datasets") == kept
    )


async def test_a_second_service_is_refused(harness, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "_RIVAL_SECONDS", 0)

    with pytest.raises(fedq.InvalidInput, match="another service is running"):
        await serve(harness.transport, ServiceSettings(tmp_path / "other"))
    with pytest.raises(fedq.InvalidInput, match="another coordinator is using"):
        await serve(MemoryTransport(), ServiceSettings(harness.state))

    assert await harness.datasets() == []


async def test_a_foreign_or_newer_folder_is_left_as_it_is(harness, tmp_path):
    (theirs := tmp_path / "project" / "runs" / "mine").mkdir(parents=True)
    await harness.stop()
    with closing(sqlite3.connect(harness.state / "service.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")

    with pytest.raises(fedq.InvalidInput, match="has format 99"):
        await harness.start()
    with pytest.raises(fedq.InvalidInput, match="is not a service's state folder"):
        await Harness(tmp_path / "project").start()

    assert theirs.exists()


@pytest.mark.parametrize(
    ("activity", "times_out"),
    [
        (lambda tick: {"queued": True, "waiting": "no worker is serving site pool"}, False),
        (lambda tick: {"pulse": tick}, False),
        (lambda tick: {}, True),
    ],
    ids=["waiting for a worker", "a long round", "silence"],
)
def test_only_time_without_progress_counts_toward_a_timeout(
    monkeypatch, capsys, activity, times_out
):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    clock.sleep = lambda _: setattr(clock, "now", clock.now + 10)
    monkeypatch.setattr(following, "time", clock)
    info = calls.RunInfo(identifier="a", owner="ada", created=0, kind="train")

    def call(*_):
        now = info.model_copy(update={"state": "finished"}) if clock.now > 1000 else info
        return calls.RunStatus(run=now, history=[], **activity(clock.now))

    with pytest.raises(fedq.TimedOut, match="no progress in 60 s") if times_out else nullcontext():
        fedq.Run(SimpleNamespace(call=call), info).wait(60, progress=True)

    assert clock.now == (70 if times_out else 1010)
    assert activity(0).get("waiting", "") in capsys.readouterr().err
