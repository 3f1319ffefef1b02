"""Our image beside a real RabbitMQ, through testcontainers."""

import json
import os
import secrets
import tomllib
from contextlib import ExitStack

import pytest

from deploy.rig import get, pod_of, rendered, variables_of
from support.processes import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

RABBITMQ = os.environ.get("RABBITMQ_IMAGE", "rabbitmq:4.3-management")
# As strict as the Helm chart.
CONFINED = {"read_only": True, "cap_drop": ["ALL"], "security_opt": ["no-new-privileges"]}


class Cluster:
    def __init__(self, stack, image, folder):
        from testcontainers.core.network import Network

        self._stack, self._image, self._folder = stack, image, folder
        self._network = stack.enter_context(Network())
        password = secrets.token_hex(16)
        self.url = f"amqp://admin:{password}@broker/"
        login = {"RABBITMQ_DEFAULT_USER": "admin", "RABBITMQ_DEFAULT_PASS": password}
        self.broker = self._start(self._container(RABBITMQ, env=login, network_aliases=["broker"]))

    def _container(self, image, **settings):
        from testcontainers.core.container import DockerContainer

        return DockerContainer(image, network=self._network, **settings)

    def _start(self, container):
        return self._stack.enter_context(container).get_wrapped_container()

    def start(self, words, variables, mounts, **settings):
        """A fedq process, with its endpoints on loopback."""
        container = self._container(
            self._image, command=words, env=variables, **CONFINED | settings
        )
        container.with_tmpfs_mount("/tmp").ports["9470"] = ("127.0.0.1", None)
        for source, target, mode in mounts:
            container.with_volume_mapping(str(source), target, mode)
        return self._start(container)

    def volume(self):
        volume = self.broker.client.volumes.create()
        self._stack.callback(volume.remove)
        return volume.name

    def fedq(self, *words):
        """As the administrator, in the job's folder."""
        mounts = [(self._folder, "/site", "rw")]
        command = self.start(list(words), {"FEDQ_BROKER": self.url}, mounts, user=os.getuid())
        assert command.wait()["StatusCode"] == 0, command.logs().decode()
        return command.logs(stderr=False).decode().strip()


def address_of(container):
    container.reload()
    assert container.status == "running", container.logs().decode()
    return f"http://127.0.0.1:{container.ports['9470/tcp'][0]['HostPort']}"


async def answer(container, path):
    def answered():
        try:
            return get(address_of(container) + path)
        except OSError:
            return None

    return await until(answered)


@pytest.fixture
async def cluster(image, job):
    with ExitStack() as stack:
        cluster = Cluster(stack, image, job.folder)
        await until(lambda: b"Server startup complete" in cluster.broker.logs(), 300)
        yield cluster


async def test_scaling_and_killing_containers_changes_no_bit(cluster, job, unbroken):
    cluster.fedq("site", "add", "pool")
    pool = tomllib.loads((job.folder / "pool.toml").read_text())["broker"]

    def start_worker():
        words = ["worker", "--allow=gated:Gated", "--grace=300", "--metrics=0.0.0.0:9470"]
        mounts = [(job.folder, "/site", "ro"), (job.gate, "/gate", "rw")]
        return cluster.start(words, {"FEDQ_BROKER": pool}, mounts)

    coordinator = cluster.start(
        ["coordinator", "--state=/var/lib/fedq", "--metrics=0.0.0.0:9470"],
        {"FEDQ_BROKER": cluster.url},
        [(cluster.volume(), "/var/lib/fedq", "rw")],
    )
    first = start_worker()
    await answer(coordinator, "/readyz")
    run = cluster.fedq("submit", "job.toml")
    job.allow(rounds=1)
    assert await job.halted(workers=1) == {first.short_id}
    assert first.exec_run(["id", "-u"]).output == b"10001\n"

    second, third = start_worker(), start_worker()
    assert await job.halted(workers=3) == {each.short_id for each in (first, second, third)}
    job.allow(rounds=2)
    await job.halted(workers=3)
    assert json.loads(await answer(coordinator, "/backlog/pool"))["tasks"] >= job.CLIENTS

    first.kill()
    second.kill("SIGTERM")
    await until(lambda: b"finishing the current task" in second.logs())
    job.allow(rounds=2)
    assert (first.wait()["StatusCode"], second.wait()["StatusCode"]) == (137, 0)
    assert b"handing the task back" not in second.logs()
    assert await job.halted(workers=1) == {third.short_id}

    coordinator.kill()
    coordinator.wait()
    coordinator.start()
    job.allow(rounds=job.ROUNDS)
    await answer(coordinator, "/readyz")
    cluster.fedq("status", run, "--watch")
    cluster.fedq("export", run, "--out=out")
    assert job.bits == unbroken


async def test_the_charts_pods_train_on_a_sites_own_data(cluster, job, tmp_path):
    """Each pod becomes a container here, with its command, variables, user and mounts."""
    cluster.fedq("site", "add", "north")
    site_file = tmp_path / "north.toml"
    dataset = '[datasets.scans]\ntrain = "data/0.npz"\n'
    site_file.write_text((job.folder / "north.toml").read_text() + dataset)
    secrets = {"broker": {"url": cluster.url}}
    sources = {"scans": job.folder, "north": site_file}
    sources |= {"lab-coordinator": cluster.volume(), "kept": cluster.volume()}
    chart = rendered(
        {
            "image": "unused",
            "coordinator": {"brokerSecret": {"name": "broker"}, "sites": ["north"]},
            "worker": {
                "siteSecret": {"name": "north"},
                "dataClaim": "scans",
                "stateClaim": "kept",
            },
        }
    )

    async def start(role):
        pod, container = pod_of(chart["Deployment", role])
        volumes = {
            its["name"]: sources[name]
            for its in pod["volumes"]
            if (name := its.get("persistentVolumeClaim", {}).get("claimName"))
            or (name := its.get("secret", {}).get("secretName"))
        }
        mounts = [
            (volumes[its["name"]], its["mountPath"], "ro" if its.get("readOnly") else "rw")
            for its in container["volumeMounts"]
            if its["mountPath"] != "/tmp"
        ]
        variables, user = variables_of(container, secrets), pod["securityContext"]["runAsUser"]
        started = cluster.start(container["args"], variables, mounts, user=user)
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            await answer(started, container[probe]["httpGet"]["path"])
        return started

    await start("coordinator")
    worker = await start("worker")
    del job.tables["model"]["form"]
    job.tables["data"] = {"sites": ["north"], "dataset": "scans"}
    job.change(rounds=2)
    run = json.loads(cluster.fedq("submit", "job.toml", "--watch", "--json"))

    assert [record["clients"] for record in run["history"]] == [["north"], ["north"]]
    assert worker.exec_run(["ls", "/site/state/runs"]).output.split() == [run["id"].encode()]
