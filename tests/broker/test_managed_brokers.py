"""Brokers with limits, and without streams."""

import json

import pytest
from structlog.testing import capture_logs
from yarl import URL

from fedq._doctor.broker import examine_broker
from fedq_common.concurrency import race
from fedq_common.errors import InvalidInput
from fedq_common.transport.address import why_no_streams
from fedq_common.transport.interface import AccessRefused
from fedq_common.transport.rabbit import RabbitTransport
from fedq_worker.worker import Worker
from support.jobs import BallastJob, trusting
from support.processes import until

pytestmark = pytest.mark.xdist_group("managed")
EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}
HOSTS = {
    "few-connections": (EVERYTHING, {"max-connections": 3}),
    "few-queues": (EVERYTHING, {"max-queues": 1}),
    "no-streams": (EVERYTHING | {"configure": r"^(tasks|up|inbox)\.|^(model|data)\.\w{16}$"}, {}),
}


@pytest.fixture(scope="module")
def urls(shared_broker, tmp_path_factory):
    url = URL(shared_broker.url)
    definitions = {
        "vhosts": [{"name": host} for host in HOSTS],
        "permissions": [{"user": url.user, "vhost": k, **its} for k, (its, _) in HOSTS.items()],
        "parameters": [
            {"component": "vhost-limits", "name": "limits", "vhost": host, "value": limits}
            for host, (_, limits) in HOSTS.items()
            if limits
        ],
    }
    (file := tmp_path_factory.mktemp("managed") / "hosts.json").write_text(json.dumps(definitions))
    shared_broker.control(
        "eval", f'rabbit_definitions:import_raw(element(2, file:read_file("{file}"))).'
    )
    return {host: str(url.with_path(host)) for host in (*HOSTS, "missing")}


async def test_a_worker_waits_for_a_full_broker_and_quotes_it(urls):
    transport = RabbitTransport(urls["few-connections"])
    occupant, worker = await transport.worker_link("pool"), Worker(transport, trusting("cpu"))

    async def make_room():
        await until(lambda: "connection limit (3) is reached" in worker.stats().why_unready)
        await occupant.close()
        await until(lambda: worker.stats().why_unready is None)
        return "connected"

    assert await race(worker.serve(), make_room()) == "connected"


async def test_a_virtual_host_that_does_not_exist_is_still_final(urls):
    with pytest.raises(AccessRefused, match=r"no such virtual host.*missing"):
        await RabbitTransport(urls["missing"]).worker_link("pool")


async def test_a_limit_on_queues_ends_the_run_with_the_brokers_reason(urls, tmp_path):
    with pytest.raises(InvalidInput, match=r"refuses a queue.*queue limit.*\(1\) is reached"):
        await BallastJob(tmp_path, 1).run(broker=urls["few-queues"])


@pytest.mark.parametrize("how", ["refused", "switched off"])
async def test_weights_travel_without_streams_and_the_doctor_says_so(urls, url, tmp_path, how):
    address = urls["no-streams"] if how == "refused" else f"{url}?streams=off"
    job, worker = (
        BallastJob(tmp_path, 6, rounds=2),
        Worker(RabbitTransport(address), trusting("cpu")),
    )

    with capture_logs() as logs:
        await race(job.run(broker=address), worker.serve())

    assert job.is_exact()
    warnings = [each["event"] for each in logs if each["log_level"] == "warning"]
    assert warnings == ["the broker refuses streams; doing without"] * (how == "refused")
    assert "each worker gets its own copy" in await about_streams(address)


async def about_streams(address):
    findings = [each async for each in examine_broker(address, None, coordinating=True)]
    return next(each.found for each in findings if each.subject == "streams")


async def test_the_doctor_tries_a_stream(url):
    assert "sent once for all workers" in await about_streams(url)


@pytest.mark.parametrize(
    ("address", "is_tried"),
    [
        ("amqps://b-1234.mq.eu-west-1.amazonaws.com", False),
        ("amqps://b-1234.mq.us-east-1.on.aws", False),
        ("amqps://b-1234.mq.us-east-1.on.aws?streams=on", True),
        ("amqps://ec2-1-2-3-4.eu-west-1.compute.amazonaws.com", True),
    ],
)
def test_no_stream_is_ever_made_on_amazon_mq(address, is_tried):
    assert (why_no_streams(URL(address)) is None) == is_tried
