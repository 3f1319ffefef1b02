"""docs/deployment.md's steps for Compose, in a copy of the repository."""

import json
import os
import secrets
import shutil
import socket
from contextlib import ExitStack
from urllib.parse import urlencode

import pytest

from deploy.rig import ROOT, compose_program, dashboard_queries, get, missing, run
from support.processes import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

PORTS = ("BROKER_PORT", "STATUS_PORT", "PROMETHEUS_PORT")
# The run has neither a GPU nor privacy.
IDLE_PANELS = {"GPU memory", "Epsilon of each run", "Privacy budget used"}


class Stack:
    def __init__(self, clone, job):
        self.folder, self._job = clone / "deploy", job
        with ExitStack() as held:
            sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in PORTS]
            self.ports = {
                name: its.getsockname()[1] for name, its in zip(PORTS, sockets, strict=True)
            }
        gated = {
            "environment": {"FEDQ_ALLOW": "gated:Gated", "FEDQ_PATH": "/job"},
            "volumes": [f"{job.folder}:/job:ro", f"{job.gate}:/gate"],
        }
        changes = {"services": {"worker": gated, "grafana": {"profiles": ["off"]}}}
        (self.folder / "test.yaml").write_text(json.dumps(changes))
        settings = self.ports | {
            "COMPOSE_PROJECT_NAME": f"fedq-test-{secrets.token_hex(4)}",
            "COMPOSE_FILE": "compose.yaml:compose.tls.yaml:compose.monitoring.yaml:test.yaml",
            "IMAGE": "fedq-test",
            "WORKERS": 1,
            "BROKER_PASSWORD": secrets.token_hex(16),
            "GRAFANA_PASSWORD": secrets.token_hex(16),
        }
        (self.folder / ".env").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
        run(self.folder / "certify", "127.0.0.1")

    def compose(self, *words):
        return run("docker", "compose", *words, cwd=self.folder)

    def admin(self, *words):
        return run(self.folder / "admin", *words, cwd=self._job.folder).strip()

    def scale(self, workers):
        self.compose("up", "--detach", "--scale", f"worker={workers}")

    def containers(self, service):
        return {its[:12] for its in self.compose("ps", "--quiet", service).split()}

    def query(self, expression):
        query = urlencode({"query": expression.replace("$__rate_interval", "10m")})
        answer = get(f"http://127.0.0.1:{self.ports['PROMETHEUS_PORT']}/api/v1/query?{query}")
        return [float(series["value"][1]) for series in json.loads(answer)["data"]["result"]]


@pytest.fixture
def stack(engine, job, tmp_path, monkeypatch):
    if compose_program() != ["docker", "compose"]:
        missing("Compose as a plugin of docker")
    # They would beat .env, and aim the test at somebody's real deployment.
    for name in list(os.environ):
        if name.startswith(("COMPOSE_", "BROKER_")) or name in (*PORTS, "IMAGE", "WORKERS"):
            monkeypatch.delenv(name)
    clone = tmp_path / "clone"
    files = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in files.splitlines():
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, clone / name)
    if wheels := os.environ.get("WHEELS"):
        shutil.copytree(ROOT / wheels, clone / wheels)
    stack = Stack(clone, job)
    try:
        stack.compose("up", "--build", "--wait")
        yield stack
    finally:
        print(stack.compose("logs", "--tail=30"))
        stack.compose("down", "--volumes", "--timeout=0")


async def test_from_a_clone_to_workers_on_several_machines(engine, stack, job, unbroken):
    def outside(*words, **settings):
        """It reaches only the published port, as another machine would."""
        mounts = [f"{job.folder}:/site", f"{job.gate}:/gate"]
        return engine.containers.run(
            "fedq-test:cpu", words, user=os.getuid(), network="host", volumes=mounts, **settings
        )

    stack.admin("user", "add", "ada")
    run_id = outside("submit", "job.toml", "--settings=ada.toml", remove=True).decode().strip()
    job.allow(rounds=1)
    first, coordinator = await job.halted(workers=1), stack.containers("coordinator")

    stack.scale(3)
    assert first < await job.halted(workers=3) == stack.containers("worker")
    assert stack.containers("coordinator") == coordinator
    await until(lambda: stack.query("sum(fedq_worker_ready)") == [3])
    job.allow(rounds=2)
    await job.halted(workers=3)
    stack.scale(1)
    assert await job.halted(workers=1) == stack.containers("worker")

    stack.compose("cp", "worker:/site/pool.toml", job.folder)
    stack.admin("site", "add", "pool")
    assert 'broker = "amqps://pool:' in (job.folder / "pool.toml").read_text()
    words = ["worker", "--config=pool.toml", "--allow=gated:Gated"]
    remote = outside(*words, hostname="remote", detach=True)
    try:
        assert "remote" in await job.halted(workers=2)
        job.allow(rounds=2)
        await job.halted(workers=2)
    finally:
        remote.remove(force=True)

    queries = dashboard_queries()
    await until(
        lambda: {title for title in queries if not stack.query(queries[title])} == IDLE_PANELS
    )
    assert run_id in get(f"http://127.0.0.1:{stack.ports['STATUS_PORT']}/")

    stack.compose("down", "--timeout=0")
    stack.compose("up", "--wait")
    job.allow(rounds=job.ROUNDS)
    stack.admin("status", run_id, "--watch")
    stack.admin("export", run_id, "--out=out")
    assert job.bits == unbroken
