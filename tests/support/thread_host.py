"""The embedded service in a thread of the test's own process, where it starts at once."""

import asyncio
import math
import socket
import threading
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

from fedq._api import embedded, host
from fedq._worker import load_site
from fedq_common.concurrency import race
from fedq_worker.worker import Worker
from support.cluster import wait_for
from support.processes import until


class _Thread(threading.Thread):
    """In place of the host's process."""

    def __init__(self, command, stdin, **_):
        super().__init__(daemon=True)
        self._settings = host.HostSettings.model_validate_json(command[-1])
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


class SiteWorkers:
    """Stops and starts the sites' workers of a host that is in a thread."""

    def __init__(self, monkeypatch):
        self._wanted, self._serving, self._make = {}, set(), host.Worker
        monkeypatch.setattr(host, "Worker", self._replaceable)

    def stop(self, site):
        self._wanted[site.name] = None
        wait_for(lambda: site.name not in self._serving)

    def restart(self, site):
        """With its file as that is now."""
        self.stop(site)
        self._wanted[site.name] = load_site(site.file)

    def _replaceable(self, transport, settings):
        name, first = settings.site.name, self._make(transport, settings)
        self._wanted[name] = settings.site

        async def serve(worker=first):
            while True:
                self._serving.add(name)
                await race(worker.serve(), until(lambda: not self._wanted[name], math.inf))
                self._serving.remove(name)
                site = await until(lambda: self._wanted[name], math.inf)
                worker = self._make(transport, replace(settings, site=site))

        return SimpleNamespace(warm=first.warm, serve=serve)
