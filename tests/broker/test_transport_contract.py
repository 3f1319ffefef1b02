"""What every transport must do."""

import asyncio
import gc
import os
import secrets
from contextlib import aclosing

import pytest
from aio_pika.tools import OneShotCallback

from fedq_common.blob_files import Assembly
from fedq_common.files import blob_of
from fedq_common.transport import rabbit
from fedq_common.transport.chunks import receive_chunks, send_chunks, whole_chunks
from fedq_common.transport.interface import AlreadyServed, Gone, LinkLost
from fedq_common.transport.memory import MemoryTransport
from fedq_common.transport.rabbit import RabbitTransport
from fedq_protos.reports import Chunk
from fedq_protos.wire import encode
from support.processes import until


class Links:
    def __init__(self, transport):
        self.transport, self.opened = transport, []
        self.site, self.inbox, self.stream = (secrets.token_hex(4) for _ in range(3))

    async def coordinator(self, inbox=None):
        self.opened.append(await self.transport.coordinator_link(inbox or self.inbox, [self.site]))
        return self.opened[-1]

    async def worker(self):
        self.opened.append(await self.transport.worker_link(self.site))
        return self.opened[-1]

    async def service(self):
        self.opened.append(await self.transport.service_link())
        return self.opened[-1]

    async def caller(self):
        self.opened.append(await self.transport.caller_link())
        return self.opened[-1]


@pytest.fixture(params=["memory", "rabbit"])
async def links(request, shared_broker):
    real = request.param == "rabbit"
    links = Links(RabbitTransport(shared_broker.url) if real else MemoryTransport("fedq"))
    yield links
    for link in links.opened:
        await link.close()


async def counted(coordinator, site, **expected):
    async def matches():
        return expected.items() <= (await coordinator.queue_stats(site))._asdict().items()

    await until(matches)


async def test_workers_compete_and_each_holds_one_task_at_a_time(links):
    coordinator, first, second = (
        await links.coordinator(),
        await links.worker(),
        await links.worker(),
    )
    for body in (b"a", b"b", b"c"):
        await coordinator.send_task(links.site, body)

    a, b = await first.next_task(), await second.next_task()
    await counted(coordinator, links.site, workers=2, queued=1)
    await b.ack()
    c = await second.next_task()

    assert [(each.body, each.redelivered) for each in (a, b, c)] == [
        (b"a", False),
        (b"b", False),
        (b"c", False),
    ]


async def test_a_worker_may_come_before_any_coordinator(links):
    waiting = asyncio.create_task((await links.worker()).next_task())

    await (await links.coordinator()).send_task(links.site, b"a")

    assert (await waiting).body == b"a"


async def test_an_unacknowledged_task_goes_to_another_worker(links):
    coordinator, first, second = (
        await links.coordinator(),
        await links.worker(),
        await links.worker(),
    )
    await coordinator.send_task(links.site, b"a")
    taken = await first.next_task()

    await first.close()

    again = await second.next_task()
    assert (again.body, again.redelivered) == (b"a", True)
    with pytest.raises(LinkLost):
        await taken.ack()
    assert await first.wait_lost()


async def test_letters_wait_in_order_for_a_coordinator_that_is_away(links):
    coordinator, worker = await links.coordinator(), await links.worker()
    await worker.send(links.inbox, b"read")
    await worker.send(links.inbox, b"not acknowledged")
    await (await coordinator.receive()).ack()
    await coordinator.receive()
    await coordinator.close()
    await worker.send(links.inbox, b"sent meanwhile")

    back = await links.coordinator()

    messages = [await back.receive(), await back.receive()]
    assert [message.body for message in messages] == [b"not acknowledged", b"sent meanwhile"]
    assert messages[0].site == links.site


async def test_each_coordinator_gets_only_its_own_letters(links):
    ours, theirs = await links.coordinator(), await links.coordinator(f"{links.inbox}-other")
    worker = await links.worker()

    await worker.send(f"{links.inbox}-other", b"theirs")
    await worker.send(links.inbox, b"ours")

    assert [(await link.receive()).body for link in (ours, theirs)] == [b"ours", b"theirs"]


async def test_answers_find_their_questions(links):
    coordinator, worker = await links.coordinator(), await links.worker()
    asking = asyncio.gather(*(worker.ask(links.inbox, body, 60) for body in (b"a", b"b")))

    for message in reversed([await coordinator.receive(), await coordinator.receive()]):
        await message.reply(message.body.upper())

    assert await asking == [b"A", b"B"]


async def test_an_unanswered_question_times_out_and_the_link_lives_on(links):
    coordinator, worker = await links.coordinator(), await links.worker()

    with pytest.raises(TimeoutError):
        await worker.ask(links.inbox, b"anyone?", 0.2)

    await coordinator.send_task(links.site, b"a")
    assert (await worker.next_task()).body == b"a"


async def test_a_deleted_inbox_is_gone(links):
    coordinator, worker = await links.coordinator(), await links.worker()

    await coordinator.delete_inbox()

    with pytest.raises(Gone):
        await worker.send(links.inbox, b"late")
    with pytest.raises(Gone):
        await worker.ask(links.inbox, b"late", 60)


async def test_a_blob_above_the_message_limit_reaches_early_and_late_readers(links, tmp_path):
    coordinator, original = await links.coordinator(), tmp_path / "original"
    original.write_bytes(os.urandom(21 * 2**20 + 5))
    blob = blob_of(original)

    async def read(name):
        stream = (await links.worker()).read_stream(links.stream)
        await receive_chunks(stream, blob.size, Assembly(tmp_path / name), patience=60)

    async def append_twice(position, data):
        for _ in range(2):
            await coordinator.append(links.stream, encode(Chunk(position=position, data=data)))

    await coordinator.create_stream(links.stream)
    await asyncio.gather(
        read("early"), send_chunks(original, range(blob.size), whole_chunks(), append_twice)
    )
    await read("late")
    await coordinator.delete_stream(links.stream)

    assert blob_of(tmp_path / "early") == blob_of(tmp_path / "late") == blob


async def test_deleting_a_stream_ends_its_readers(links):
    coordinator, worker = await links.coordinator(), await links.worker()
    await coordinator.create_stream(links.stream)
    await coordinator.append(links.stream, b"a")
    reading = worker.read_stream(links.stream)
    assert await anext(reading) == b"a"

    await coordinator.delete_stream(links.stream)
    await coordinator.delete_stream(links.stream)

    for reader in (reading, worker.read_stream(links.stream)):
        with pytest.raises(Gone):
            await anext(reader)
    with pytest.raises(Gone):
        await coordinator.append(links.stream, b"b")


async def test_calls_find_their_answers_and_name_their_user(links):
    service, caller = await links.service(), await links.caller()
    bodies = [b"a", b"b" * 3 * 2**20]
    calling = asyncio.gather(*(caller.call(body, 60) for body in bodies))

    for call in reversed([await service.next_call(), await service.next_call()]):
        assert call.user == "fedq"
        await call.reply(call.body.upper())
        await call.ack()

    assert await calling == [body.upper() for body in bodies]


async def test_there_is_one_service_at_a_time_and_the_next_gets_the_open_calls(links):
    first, caller = await links.service(), await links.caller()
    with pytest.raises(AlreadyServed):
        await links.service()
    calling = asyncio.create_task(caller.call(b"a", 60))
    await first.next_call()

    await first.close()

    call = await (await links.service()).next_call()
    await call.reply(b"late")
    await call.ack()
    assert (call.body, await calling) == (b"a", b"late")


async def test_a_call_that_timed_out_is_never_served(links):
    await (await links.service()).close()
    caller = await links.caller()
    with pytest.raises(TimeoutError):
        await caller.call(b"given up", 0.2)
    await asyncio.sleep(0.5)  # The broker's clock started a little after ours.
    calling = asyncio.create_task(caller.call(b"wanted", 60))

    call = await (await links.service()).next_call()
    await call.reply(b"")
    await call.ack()

    await calling
    assert call.body == b"wanted"


async def test_a_task_that_has_expired_reaches_no_worker(links):
    coordinator = await links.coordinator()
    await coordinator.send_task(links.site, b"stale", 0.05)
    await counted(coordinator, links.site, queued=0)
    await coordinator.send_task(links.site, b"wanted", 60)

    assert (await (await links.worker()).next_task()).body == b"wanted"


async def test_a_link_keeps_nothing_of_the_streams_that_it_has_read_or_missed(links):
    coordinator, worker = await links.coordinator(), await links.worker()
    await coordinator.create_stream(links.stream)
    await coordinator.append(links.stream, b"a")

    def remains():
        gc.collect()
        return sum(type(each) is OneShotCallback for each in gc.get_objects())

    before = remains()
    for _ in range(10):
        async with aclosing(worker.read_stream(links.stream)) as reading:
            await anext(reading)
        with pytest.raises(Gone):
            await anext(worker.read_stream(f"{links.stream}-missing"))

    await until(lambda: remains() < before + 3, 20)
    await coordinator.delete_stream(links.stream)


async def test_an_idle_worker_that_subscribes_anew_still_holds_one_task_at_a_time(
    links, monkeypatch
):
    monkeypatch.setattr(rabbit, "_IDLE_SECONDS", 0.05)
    coordinator, worker = await links.coordinator(), await links.worker()
    waiting = asyncio.create_task(worker.next_task())
    await asyncio.wait([waiting], timeout=0.5)
    monkeypatch.undo()

    for body in (b"a", b"b"):
        await coordinator.send_task(links.site, body)

    assert (await waiting).body in (b"a", b"b")
    await counted(coordinator, links.site, workers=1, queued=1)
