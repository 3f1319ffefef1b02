"""Several hosts on one machine: namespaces with names and networks of their own, and a cable from
each to a switch. The switch is a namespace too, so nothing listens on the machine's own network.
"""

import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from support.processes import FEDQ

_PASS_A_LISTENER = """
import socket
listener = socket.create_server(("0.0.0.0", 5672))
socket.send_fds(socket.socket(fileno=0), [b"."], [listener.fileno()])
"""


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


class Network(ExitStack):
    def __enter__(self):
        if not (shutil.which("ip") and shutil.which("unshare")):
            pytest.skip("needs iproute2 and unshare")
        self._prefix, self._hosts = f"fedq-test-{secrets.token_hex(4)}", []
        try:
            self._switch = self._namespace("switch")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"may not make a network namespace: {error.stderr.decode().strip()}")
        return self

    def _namespace(self, name):
        _ip(f"netns add {(namespace := f'{self._prefix}-{name}')}")
        self.callback(_ip, f"netns delete {namespace}")
        return namespace

    def listener(self):
        """A socket on the switch's AMQP port, which this process can accept on."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = ["ip", "netns", "exec", self._switch, sys.executable, "-c", _PASS_A_LISTENER]
            subprocess.run(command, stdin=theirs, check=True)
            (descriptor,) = socket.recv_fds(ours, 1, 1)[1]
        return self.enter_context(socket.socket(fileno=descriptor))

    def add_host(self, name):
        """The command that runs fedq there, and the switch's address as the host sees it."""
        host, net = self._namespace(name), f"10.0.{len(self._hosts)}"
        self._hosts.append(name)
        _ip(f"-n {self._switch} link add {name} type veth peer name eth0 netns {host}")
        for namespace, end, address in ((self._switch, name, 1), (host, "eth0", 2)):
            _ip(f"-n {namespace} address add {net}.{address}/24 dev {end}")
            _ip(f"-n {namespace} link set {end} up")
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', name]
        return ["ip", "netns", "exec", host, *named, *FEDQ], f"{net}.1"

    def unplug(self, name):
        _ip(f"-n {self._switch} link set {name} down")
