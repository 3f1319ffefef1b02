"""Where the servers listen, and what happens if they cannot."""

import pytest
from structlog.testing import capture_logs

from fedq._cli.monitoring import monitor_settings
from fedq_common.errors import InvalidInput
from fedq_common.monitoring.address import parse_address
from fedq_coordinator.monitoring.serving import monitored
from monitoring.probes import aside, server_in, taken_port
from support.jobs import Job


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("9100", "127.0.0.1:9100"),
        ("0.0.0.0:0", "0.0.0.0:0"),
        ("[::1]:80", "[::1]:80"),
        ("off", "None"),
    ],
)
def test_a_bare_port_is_on_loopback(text, address):
    assert str(parse_address("--metrics", text, default_port=1)) == address


@pytest.mark.parametrize("text", ["", ":9100", "65536", "-1", "host", "http://host:1", "::1:80"])
def test_anything_else_is_no_address(text):
    with pytest.raises(InvalidInput, match=r"--metrics: .* is not \[HOST:\]PORT"):
        parse_address("--metrics", text)


async def test_a_port_that_was_named_must_be_free(tmp_path, fleet):
    with taken_port() as taken:
        port = taken.getsockname()[1]
        broker = {"FEDQ_BROKER": f"amqp://127.0.0.1:{port}"}
        commands = [
            fleet.start("worker", "--device=cpu,cpu", f"--metrics={port}", **broker),
            fleet.start(
                "coordinator", "--state", tmp_path / "state", f"--status-page={port}", **broker
            ),
            fleet.run(job := Job(tmp_path), f"--metrics={port}"),
        ]
        for command in commands:
            assert await command.status() == 2
            assert f"at 127.0.0.1:{port}: Address already in use" in command.stderr
    assert not job.out.exists()


async def test_the_default_port_gives_way_and_a_starting_coordinator_answers():
    with taken_port() as taken, capture_logs() as events:
        port = taken.getsockname()[1]
        async with monitored(monitor_settings("0", None, None, page_port=port), ["pool"]):
            page, metrics = server_in(events, "the status page"), server_in(events)

            assert page.url.port != port
            assert "starting up" in (await aside(page.get, "/")).text
            assert await aside(metrics.readiness) == (503, "starting up\n")
            assert (await aside(metrics.get, "/healthz")).status == 200
            assert (await aside(metrics.get, "/backlog/pool")).status == 503
