"""amqps, and every way in which a connection is refused for good."""

import base64
import ssl
from unittest import mock

import pytest
import trustme
from aiohttp import web
from yarl import URL

from fedq_common.errors import InvalidInput
from fedq_common.transport import reconnect
from fedq_common.transport.address import parse_urls
from fedq_common.transport.interface import AccessRefused, LinkLost
from fedq_common.transport.rabbit import RabbitTransport
from fedq_common.transport.reconnect import Reconnector
from support.guarded import Guarded


class Connected(Exception):
    pass


async def outcome(url):
    """Of a process's first connection. One that was tried for ever would hang the test."""

    async def stop(link):
        raise Connected("connected")

    transport = RabbitTransport(url)
    with pytest.raises((Connected, InvalidInput)) as ended:
        await Reconnector(transport.address, transport.caller_link).forever(stop)
    assert URL(url.partition(",")[0]).password not in str(ended.value)
    return str(ended.value)


@pytest.fixture
def stranger(tmp_path):
    ca, files = trustme.CA(), {name: tmp_path / f"{name}.pem" for name in ("ca", "cert", "key")}
    leaf = ca.issue_cert("a-client")
    ca.cert_pem.write_to_path(files["ca"])
    leaf.cert_chain_pems[0].write_to_path(files["cert"])
    leaf.private_key_pem.write_to_path(files["key"])
    return files


async def test_a_private_ca_comes_from_a_file_or_from_the_url_itself(lasting_broker):
    der = ssl.PEM_cert_to_DER_cert(lasting_broker.files["ca"].read_text())
    pasted = f"{lasting_broker.tls_url(cafile=None)}&cadata={base64.b64encode(der).decode()}"

    assert await outcome(lasting_broker.tls_url()) == "connected"
    assert await outcome(pasted) == "connected"


async def test_a_name_that_cannot_exist_is_no_traceback(lasting_broker):
    for url in ("amqp://u:hunter2@a..b/", lasting_broker.url + "v" * 300):
        assert "not a valid name" in await outcome(url)


async def test_an_outage_gives_refused_credentials_their_minute_again(monkeypatch):
    now, link = [0], mock.AsyncMock()
    attempts = iter([link, AccessRefused(), LinkLost(), AccessRefused(), link])
    endings = iter([LinkLost(), Connected()])

    async def connect():
        now[0] += 40
        if isinstance(attempt := next(attempts), Exception):
            raise attempt
        return attempt

    async def use(link):
        raise next(endings)

    monkeypatch.setattr(reconnect, "time", mock.Mock(monotonic=lambda: now[0]))
    monkeypatch.setattr(reconnect, "_RETRY_SECONDS", 0)
    with pytest.raises(Connected):
        await Reconnector("here", connect).forever(use)


async def test_each_refusal_names_its_cause(lasting_broker, stranger):
    url, plain = lasting_broker.tls_url, URL(lasting_broker.url)
    ours = lasting_broker.files["client"]
    causes = {
        url(cafile=None): "its certificate is not trusted",
        url(cafile=stranger["ca"]): "its certificate is not trusted",
        url(host="127.0.0.1"): "its certificate is for another host",
        url(certfile=None): "it wants a client certificate",
        url(certfile=stranger["cert"], keyfile=stranger["key"]): "client certificate (unknown ca)",
        url(certfile=ours, keyfile=stranger["key"]): "the key is another certificate's",
        url(cafile="absent.pem"): "cannot read a CA from absent.pem: No such file",
        url(cafile=__file__): "it must be in PEM form",
        url(cafile=None, cadata="?"): "cannot read a CA from `cadata`",
        str(URL(url()).with_port(plain.port)): "that port does not speak TLS",
        str(plain.with_port(lasting_broker.tls_port)): "write amqps://",
        str(URL(url()).with_password("wrong-password")): "refused the user name or password",
        str(plain.with_path("absent")): "no such virtual host",
    }

    for address, cause in causes.items():
        assert cause in await outcome(address), cause


async def test_an_http_port_is_named(lasting_broker, unused_tcp_port):
    plain, web_server = URL(lasting_broker.url), web.AppRunner(web.Application())
    await web_server.setup()
    await web.TCPSite(web_server, "127.0.0.1", unused_tcp_port).start()

    with pytest.raises(LinkLost, match=r"as RabbitMQ's HTTP port .* usually 5672"):
        await RabbitTransport(str(plain.with_port(plain.port + 10000))).caller_link()
    assert "that port speaks HTTP" in await outcome(str(plain.with_port(unused_tcp_port)))
    await web_server.cleanup()


async def test_one_node_that_answers_is_enough_and_has_the_last_word(url, unused_tcp_port):
    def both(live):
        return f"{live.with_port(unused_tcp_port)},{live}"

    assert await outcome(both(URL(url))) == "connected"
    assert "refused the user name" in await outcome(both(URL(url).with_password("wrong-password")))


async def test_a_worker_with_the_wrong_ca_exits_with_2(lasting_broker, stranger, fleet):
    worker = fleet.worker(lasting_broker.tls_url(cafile=stranger["ca"]))

    assert await worker.status() == 2
    assert "its certificate is not trusted" in worker.stderr


@pytest.mark.slow
async def test_client_certificates_are_optional(tmp_path, fleet):
    fleet.brokers.append(broker := await Guarded(tmp_path, client_certificates=False).start())
    public = f"--public-url=amqps://localhost:{broker.tls_port}?cafile={broker.files['ca']}"

    assert await outcome(broker.add("site", "north", tmp_path, public)) == "connected"


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("amqps://u:hunter2@h/?no_verify_ssl=1", "unknown key 'no_verify_ssl'"),
        ("amqp://u:hunter2@h/?cafile=ca.pem", "must start with amqps://"),
        ("amqps://u:hunter2@h/?keyfile=k.pem", "needs `certfile` too"),
        ("amqp://u:hunter2@h/?heartbeat=soon", "whole number of seconds"),
        ("amqp://u:hunter2@a/,amqp://u:hunter2@b/other", "same user and virtual host"),
        ("amqp://u:hunter2@a/ amqp://u:hunter2@b/", "commas between them"),
        ("amqp://u:hunter2@a/,b", "commas between them"),
        ("amqp://u:hunter2@a,b/", "commas between them"),
        ("amqp://u:1?hunter2@h/", "percent-encoded"),
        ("amqp://u:1?cafile=hunter2@h/", "percent-encoded"),
        ("amqp://u:1/hunter2@h/", "percent-encoded"),
        ("amqp://u:a@b?hunter2@h/", "percent-encoded"),
        ("amqp://u:a@b?hunter2=c@h/", "percent-encoded"),
    ],
)
def test_a_bad_address_is_refused_without_its_password(address, message):
    with pytest.raises(InvalidInput, match=message) as refused:
        parse_urls(address)
    assert "hunter2" not in str(refused.value)


def test_a_password_may_hold_a_comma():
    assert [url.password for url in parse_urls("amqp://u:a,b@x/, amqp://u:a,b@y/")] == ["a,b"] * 2
