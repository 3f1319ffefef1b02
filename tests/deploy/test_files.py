"""The Compose files, the dashboard and the systemd units, checked without running them."""

import json
import os
import re
import shlex
import shutil
import ssl

import pytest

from deploy.rig import DEPLOY, ROOT, compose_program, dashboard_queries, options_of, run
from support.processes import FEDQ

pytestmark = pytest.mark.processes

PASSWORDS = {"BROKER_PASSWORD": "one", "GRAFANA_PASSWORD": "two"}
OVERLAYS = ("gpu", "monitoring", "tls")


def compose(overlays, settings, status=0):
    program = compose_program()
    files = ["compose.yaml", *(f"compose.{name}.yaml" for name in overlays)]
    words = [*(f"--file={name}" for name in files), f"--env-file={os.devnull}", "--profile=admin"]
    kept = ("PATH", "HOME", "DOCKER_CONFIG")
    variables = {name: os.environ[name] for name in kept if name in os.environ} | settings
    said = run(
        *program, *words, "config", "--format=json", cwd=DEPLOY, env=variables, status=status
    )
    return said if status else json.loads(said)["services"]


def published(services):
    ports = (port for service in services.values() for port in service.get("ports", []))
    return {port["target"]: port["host_ip"] for port in ports}


@pytest.mark.parametrize("name", PASSWORDS)
def test_no_password_has_a_default(name):
    assert name in compose(OVERLAYS, PASSWORDS | {name: ""}, status=1)


def test_only_the_broker_can_be_published_beyond_loopback_and_only_on_request():
    opened = published(compose(OVERLAYS, PASSWORDS | {"BROKER_BIND": "0.0.0.0"}))

    assert published(compose([], PASSWORDS)) == dict.fromkeys([5672, 8470], "127.0.0.1")
    assert opened == dict.fromkeys([8470, 9090, 3000], "127.0.0.1") | {5671: "0.0.0.0"}


def test_fedq_accepts_what_compose_gives_it():
    services = compose(OVERLAYS, PASSWORDS | {"SITES": "north,south"})
    services["admin"]["command"] = ["user", "add", "ada"]
    coordinator, worker, credentials, admin = (
        options_of(services[name]["command"], services[name]["environment"])
        for name in ("coordinator", "worker", "pool-credentials", "admin")
    )

    assert list(coordinator["--site"]) == ["north", "south"]
    assert (worker["--broker"], worker["--config"]) == (None, credentials["--out"])
    assert worker["--device"] == "all"
    assert worker["--grace"] < int(services["worker"]["stop_grace_period"].removesuffix("s"))
    assert admin["--public-url"].startswith("amqps://127.0.0.1:5671")


def test_a_renewed_certificate_names_the_new_host_and_is_from_the_same_ca(tmp_path):
    certify, tls = shutil.copy(DEPLOY / "certify", tmp_path), tmp_path / "tls"
    run(certify, "10.0.0.7")
    trusted = shutil.copy(tls / "ca.pem", tmp_path)
    verify = ["openssl", "verify", "-x509_strict", "-purpose", "sslserver", "-CAfile", trusted]
    run(*verify, "-verify_ip", "10.0.0.7", tls / "certificate.pem")

    run(certify, "broker.example")

    run(*verify, "-verify_hostname", "broker.example", tls / "certificate.pem")
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
        tls / "certificate.pem", tls / "key.pem"
    )
    assert tls.stat().st_mode & 0o077 == 0


def test_the_dashboard_asks_only_for_documented_metrics():
    documented = set(re.findall(r"fedq_\w+", (ROOT / "docs/monitoring.md").read_text()))
    asked = re.findall(r"(fedq_\w+?)(?:_sum|_count)?\b", " ".join(dashboard_queries().values()))

    assert set() < set(asked) <= documented


@pytest.mark.parametrize("name", ["fedq-coordinator.service", "fedq-worker@.service"])
def test_systemd_and_fedq_accept_the_unit(name, tmp_path):
    text = (DEPLOY / "systemd" / name).read_text()
    (unit := tmp_path / name).write_text(text.replace("/opt/fedq/bin/fedq", shlex.join(FEDQ)))
    # Otherwise a misspelt key is only a warning.
    run("systemd-analyze", "verify", "--recursive-errors=no", unit)

    (tmp_path / "coordinator.toml").write_text('broker = "amqp://broker.example/"')
    command = re.search("^ExecStart=(.*)", text, re.M)[1].replace("%d", str(tmp_path))
    variables = dict(re.findall(r"^Environment=(\w+)=(.*)", text, re.M))
    given = options_of(shlex.split(command)[1:], variables)
    assert given.get("--state") or given["--config"]
