"""A broker as an operator would run it: with its HTTP API, and TLS under a private CA."""

import asyncio
import tomllib
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import trustme
from typer.testing import CliRunner
from yarl import URL

from fedq._broker.node import _free_port
from fedq._cli import app
from support.processes import Broker


class Guarded(Broker):
    """Besides its plain port, it has a TLS port for `localhost`."""

    def __init__(self, folder, *, client_certificates=True):
        self.ca, self.tls_port = trustme.CA(), _free_port()
        self.files = {name: folder / f"{name}.pem" for name in ("ca", "server", "client")}
        self.ca.cert_pem.write_to_path(self.files["ca"])
        for name, host in {"server": "localhost", "client": "a-client"}.items():
            self.ca.issue_cert(host).private_key_and_cert_chain_pem.write_to_path(self.files[name])
        settings = {
            "listeners.ssl.1": f"127.0.0.1:{self.tls_port}",
            "management.ssl.ip": "127.0.0.1",
            "management.ssl.port": self.tls_port + 10000,
            "ssl_options.verify": "verify_peer" if client_certificates else "verify_none",
            "ssl_options.fail_if_no_peer_cert": str(client_certificates).lower(),
        }
        for listener in ("ssl_options", "management.ssl"):
            settings[f"{listener}.cacertfile"] = self.files["ca"]
            settings[f"{listener}.certfile"] = self.files["server"]
            settings[f"{listener}.keyfile"] = self.files["server"]
        lines = "".join(f"{key} = {value}\n" for key, value in settings.items())
        super().__init__(folder, lines, http_api=True)

    def tls_url(self, host="localhost", **changes):
        query = {"cafile": self.files["ca"], "certfile": self.files["client"]} | changes
        url = URL(self.url).with_scheme("amqps").with_host(host).with_port(self.tls_port)
        return str(url.with_query({key: str(value) for key, value in query.items() if value}))

    def fedq(self, *words, status=0, url=None):
        """The output of a command, given in this process by the administrator."""
        return invoke(*words, status=status, FEDQ_BROKER=url or self.url)

    def add(self, kind, name, folder, *options):
        """The URL in the file that `fedq site add` or `fedq user add` writes."""
        self.fedq(kind, "add", name, "--out", file := folder / f"{name}.toml", *options)
        return tomllib.loads(file.read_text())["broker"]

    def remove_everybody(self):
        for kind in ("site", "user"):
            for line in self.fedq(kind, "list").splitlines():
                self.fedq(kind, "remove", line.split()[0])


def invoke(*words, status=0, **variables):
    """In a thread, since a command runs an event loop of its own. It leaves our logs alone."""

    def in_thread():
        return CliRunner().invoke(app, list(map(str, words)), env=variables, catch_exceptions=False)

    with (
        patch("fedq_common.logs.configure_logs"),
        patch.object(asyncio.SelectorEventLoop, "add_signal_handler"),
        ThreadPoolExecutor() as pool,
    ):
        result = pool.submit(in_thread).result()
    assert result.exit_code == status, result.output
    return result.stdout if "--json" in words else result.output
