"""What the broker lets a site's user and a submitter do, tried with plain aio-pika."""

import asyncio
from collections import Counter

import aio_pika
import pytest
from aio_pika import Message
from aiormq.exceptions import ChannelAccessRefused

import fedq
from fedq_common.concurrency import race
from fedq_common.errors import InvalidInput
from fedq_common.transport import rabbit
from fedq_common.transport.rabbit import RabbitTransport
from fedq_worker.worker import Worker
from support.jobs import BallastJob, Job, trusting

STREAMS = ["model.0a", "data.north.0a", "data.north-east.0a", "data.pool.0a"]


def consume(name):
    async def act(channel):
        await channel.set_qos(1)
        await (await channel.get_queue(name, ensure=False)).consume(asyncio.Queue().put)

    return act


def publish(exchange, key):
    async def act(channel):
        await (await channel.get_exchange(exchange, ensure=False)).publish(Message(b"x"), key)

    return act


def bind(source, destination):
    async def act(channel):
        await (await channel.get_exchange(destination, ensure=False)).bind(source, "inbox")

    return act


async def purge(channel):
    await (await channel.get_queue("tasks.south", ensure=False)).purge()


ACTS = {
    "take its own tasks": consume("tasks.north"),
    "read weights": consume("model.0a"),
    "read its own blobs": consume("data.north.0a"),
    "publish as itself": publish("up.north", "inbox"),
    "call the service": publish("service", ""),
    "take another's tasks": consume("tasks.south"),
    "take the tasks of a longer name": consume("tasks.north-east"),
    "take the pool's tasks": consume("tasks.pool"),
    "read the pool's datasets": consume("data.pool.0a"),
    "read another's blobs": consume("data.north-east.0a"),
    "read the coordinator's inbox": consume("inbox.inbox"),
    "read the service's calls": consume("service.calls"),
    "publish as another": publish("up.south", "inbox"),
    "publish as a longer name": publish("up.north-east", "inbox"),
    "send a task": publish("", "tasks.south"),
    "send itself a task": publish("", "tasks.north"),
    "write into the weights": publish("", "model.0a"),
    "forward its letters as another's": bind("up.north", "up.south"),
    "listen to another's letters": bind("up.south", "up.north"),
    "purge another's tasks": purge,
    "declare a queue": lambda channel: channel.declare_queue("tasks.north", durable=True),
    "delete weights": lambda channel: channel.queue_delete("model.0a"),
}


async def allowed(url):
    done = set()
    async with await aio_pika.connect(url) as connection:
        for name, act in ACTS.items():
            try:
                await act(await connection.channel())
                done.add(name)
            except ChannelAccessRefused:
                pass
    return done


@pytest.fixture
async def federation(broker):
    """Everything that the acts name exists, so only permissions can stand in their way."""
    transport = RabbitTransport(broker.url)
    link = await transport.coordinator_link("inbox", ["north", "north-east", "south", "pool"])
    await (await transport.service_link()).close()
    for stream in STREAMS:
        await link.create_stream(stream)
    yield
    for stream in STREAMS:
        await link.delete_stream(stream)
    await link.delete_inbox()
    await link.close()


async def test_a_site_can_do_its_own_work_and_nothing_else(broker, federation, tmp_path):
    assert await allowed(broker.add("site", "north", tmp_path)) == {
        "take its own tasks",
        "read weights",
        "read its own blobs",
        "publish as itself",
    }


async def test_a_submitter_can_only_call_the_service(broker, federation, tmp_path):
    assert await allowed(broker.add("user", "ada", tmp_path)) == {"call the service"}


@pytest.mark.usefixtures("_all_weights_streamed")
async def test_the_pools_examples_travel_only_under_its_own_name(broker, tmp_path, monkeypatch):
    streamed, append = Counter(), rabbit._CoordinatorLink.append

    async def counting(link, stream, body):
        streamed[stream.rpartition(".")[0]] += len(body)
        await append(link, stream, body)

    monkeypatch.setattr(rabbit._CoordinatorLink, "append", counting)
    job = Job(tmp_path, sizes=[50_000], rounds=1, train={"steps": 1})
    worker = Worker(RabbitTransport(broker.add("site", "pool", tmp_path)), trusting("cpu"))

    await race(job.run(broker=broker.url), worker.serve())

    assert streamed["data.pool"] > job.clients[0][0].nbytes > 100 * streamed["model"] > 0


async def test_the_wrong_kind_of_credentials_is_an_error_at_once(broker, tmp_path):
    north = broker.add("site", "north", tmp_path)

    with pytest.raises(fedq.NotAllowed, match=r"not for this purpose.*'service'"):
        fedq.connect(north)
    with pytest.raises(InvalidInput, match=r"not for this purpose.*'tasks\.pool'"):
        await Worker(RabbitTransport(north), trusting("cpu")).serve()
    with pytest.raises(InvalidInput, match=r"not for this purpose.*configure"):
        await BallastJob(tmp_path, megabytes=1).run(broker=north)
