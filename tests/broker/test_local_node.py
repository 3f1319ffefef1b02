import signal
import socket

import aio_pika
import psutil

from fedq._broker import node
from fedq._broker.install import Installation
from support.processes import is_running, until


async def test_a_node_keeps_to_loopback_its_url_and_its_owner(fleet):
    broker = await fleet.broker(http_api=True)
    url, family = broker.url, broker.command.descendants()
    listening = [
        connection.laddr.ip
        for process in family
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(listening) >= 4
    assert set(listening) <= {"127.0.0.1", "::1"}

    broker.command.kill()
    await broker.start()

    assert not any(map(is_running, family))
    assert broker.url == url
    await (await aio_pika.connect(url)).close()

    family = broker.command.descendants()
    broker.command.signal(signal.SIGINT)
    await broker.command.succeeds()
    await until(lambda: not any(map(is_running, family)))


async def test_a_folder_in_use_is_refused(shared_broker, fleet):
    second = fleet.start("broker", "--dir", shared_broker.folder)

    assert await second.status() == 2
    assert "another broker is using" in second.stderr


async def test_a_port_in_use_is_refused(shared_broker, tmp_path, fleet):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = fleet.start("broker", "--dir", tmp_path / "node", "--port", port)

        assert await command.status() == 2
    assert f"port {port} is in use" in command.stderr


async def test_a_server_on_path_is_used_and_its_failure_is_shown(tmp_path, fleet):
    for name, script in {
        "rabbitmq-server": "echo no disk; exit 1",
        "epmd": "exec sleep 99",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    command = fleet.start("broker", "--dir", tmp_path / "node", PATH=f"{tmp_path}:/usr/bin:/bin")

    assert await command.status() == 1
    assert command.stderr == "Error: RabbitMQ stopped. Its last output:\nno disk\n"


def test_a_node_never_draws_one_port_for_two_purposes(tmp_path, monkeypatch):
    monkeypatch.setattr(node, "_PORTS", [1, 2, 3])
    monkeypatch.setattr(node, "_is_free", lambda port: True)
    unstarted = node.Node(tmp_path, Installation(tmp_path, tmp_path), port=2, lock=0)

    for _ in range(20):
        drawn = unstarted._environment()
        assert {drawn["RABBITMQ_DIST_PORT"], drawn["ERL_EPMD_PORT"]} == {"1", "3"}
