"""The embedded service in a thread of the test's own process, where it starts at once."""

import asyncio
import socket
import threading
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from fedq._api import embedded, host
from fedq_worker.worker import Worker


class _Thread(threading.Thread):
    """In place of the host's process."""

    def __init__(self, command, stdin, **_):
        super().__init__(daemon=True)
        self._settings = embedded.HostSettings.model_validate_json(command[-1])
        self._caller = socket.fromfd(stdin, socket.AF_UNIX, socket.SOCK_STREAM)
        self.start()

    def run(self):
        with self._caller:
            asyncio.run(host.host(self._settings, self._caller))

    def wait(self, timeout=None):
        self.join(timeout)

    def kill(self):
        pass


@contextmanager
def host_in_thread():
    """Its trainers are threads too. They share torch's generators, so only one may draw."""
    with (
        patch.object(embedded, "Popen", _Thread),
        patch.object(host, "Worker", lambda to, its: Worker(to, replace(its, in_process=True))),
    ):
        yield
