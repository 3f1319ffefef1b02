"""A RabbitMQ cluster of three nodes on loopback."""

import asyncio
import os
import secrets
import signal
import subprocess
from contextlib import suppress

from fedq._broker.install import find_rabbitmq
from fedq._broker.node import Node, _free_port
from fedq_common.transport.interface import LinkLost
from fedq_common.transport.rabbit import RabbitTransport
from support.processes import until

_PASSWORD = "only-on-loopback"
_NAMES = [f"fedq{number}@localhost" for number in range(3)]


class ThreeNodes:
    def __init__(self, folder):
        self._folder, self._processes, self._environments, self.urls = folder, {}, [], []

    async def __aenter__(self):
        self._installation, cookie = await find_rabbitmq(), secrets.token_hex(8)
        shared = {"ERL_EPMD_PORT": str(_free_port())}
        for name in _NAMES:
            (folder := self._folder / name).joinpath("conf.d").mkdir(parents=True)
            (folder / "identity.json").write_text(f'{{"password": "{_PASSWORD}"}}')
            (folder / ".erlang.cookie").write_text(cookie)
            (folder / ".erlang.cookie").chmod(0o400)
            (folder / "conf.d" / "cluster.conf").write_text(
                "cluster_formation.peer_discovery_backend = classic_config\n"
                + "".join(
                    f"cluster_formation.classic_config.nodes.{number} = {peer}\n"
                    for number, peer in enumerate(_NAMES, 1)
                )
            )
            node = Node(folder, self._installation, None, lock=0)
            self.urls.append(node.url)
            self._environments.append(node._environment() | shared | {"RABBITMQ_NODENAME": name})
        try:
            self._spawn("epmd", self._installation.epmd, self._environments[0])
            await asyncio.gather(*map(self.start, range(3)))
            await asyncio.to_thread(self._control, 0, "rabbitmqctl", "await_online_nodes", "3")
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_):
        for name in list(self._processes):
            self.kill(name)

    def _spawn(self, name, program, environment):
        with (self._folder / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(
                [program],
                env=environment,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    async def start(self, number):
        async def answers():
            try:
                await (await RabbitTransport(self.urls[number]).caller_link()).close()
            except LinkLost:
                return await asyncio.sleep(0.5, False)
            return True

        self._spawn(number, self._installation.server, self._environments[number])
        await until(answers, 280)

    def kill(self, number):
        process = self._processes.pop(number)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    async def partition(self, number):
        """With a wrong cookie for each of the others, it and they cannot reach each other."""
        await self._set_cookies(number, "wrong", ", erlang:disconnect_node(N)")

    async def heal(self, number):
        await self._set_cookies(number, "erlang:get_cookie()", ", net_adm:ping(N)")

    async def _set_cookies(self, number, cookie, then):
        others = ", ".join(f"'{name}'" for name in _NAMES if name != _NAMES[number])
        code = f"[begin erlang:set_cookie(N, {cookie}){then} end || N <- [{others}]]."
        await asyncio.to_thread(self._control, number, "rabbitmqctl", "eval", code)

    async def peers_of(self, number):
        nodes = await asyncio.to_thread(self._control, number, "rabbitmqctl", "eval", "nodes().")
        return nodes.count("fedq")

    async def until_dispensable(self, number):
        """Until the others have caught up, losing this node would be a second loss."""
        check = "rabbitmq-upgrade", "await_online_quorum_plus_one"
        await asyncio.to_thread(self._control, number, *check)

    def _control(self, number, tool, *arguments):
        program = self._installation.server.with_name(tool)
        loopback = {"RABBITMQ_CTL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}"}
        environment = self._environments[number] | loopback
        return subprocess.check_output([program, "-q", *arguments], env=environment, text=True)
