"""The chart's pods on a real kubelet. scripts/private_cluster.py provides images and a runtime."""

import json
import os
import secrets
import shutil
import tempfile
from pathlib import Path

import pytest

from deploy.cluster import api_server, create, kubectl, node, objects
from deploy.rig import GatedJob, helm, open_folder
from support.processes import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

WAIT = "--timeout=600s"
SMALL = {"resources": {"requests": {"cpu": "10m", "memory": "100Mi"}}}
OPENSHIFTS_USER, DATAS_GROUP = 1000680000, 5000


@pytest.fixture
async def node_folder(monkeypatch):
    if "PRIVATE_NODE" not in os.environ:
        pytest.skip("runs only under scripts/private_cluster.py")
    # Not under pytest's own folder, which it would remove with the pods' volumes still mounted.
    folder = Path(tempfile.mkdtemp(dir=os.environ["PRIVATE_NODE"]))
    async with api_server(folder, monkeypatch), node(folder):
        await until(lambda: objects("serviceaccounts"))
        start_broker()
        kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        yield folder
        kubectl("delete", "deployments,pods", "--all", "--grace-period=1")


@pytest.fixture
def jobs(tmp_path):
    return open_folder(tmp_path / "jobs")


def new_folder(path):
    """Root's, so that only the chart's fsGroup lets a pod write there."""
    path.mkdir()
    return path


def start_broker():
    login = {"RABBITMQ_DEFAULT_USER": "admin", "RABBITMQ_DEFAULT_PASS": secrets.token_hex(16)}
    container = {
        "name": "broker",
        "image": "localhost/rabbitmq",
        "imagePullPolicy": "Never",
        "env": [{"name": name, "value": value} for name, value in login.items()],
        "readinessProbe": {"tcpSocket": {"port": 5672}, "periodSeconds": 2},
    }
    create("Pod", "broker", {"containers": [container], "automountServiceAccountToken": False})
    kubectl("wait", "pod/broker", "--for=condition=Ready", WAIT)
    (pod,) = objects("pods")
    url = f"amqp://{':'.join(login.values())}@{pod['status']['podIP']}/"  # There is no DNS.
    kubectl("create", "secret", "generic", "broker", f"--from-literal=url={url}")


def provide(claim, folder):
    """A volume that is kept for the claim of that name."""
    anywhere = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
    volume = {
        "capacity": {"storage": "50Gi"},
        "accessModes": ["ReadWriteOnce"],
        "claimRef": {"namespace": "default", "name": claim},
        "local": {"path": str(folder)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [anywhere]}},
    }
    create("PersistentVolume", claim, volume)


def claimed(name, folder):
    provide(name, folder)
    wanted = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    create("PersistentVolumeClaim", name, wanted)
    return name


def mounting(claims):
    return {
        "volumes": [{"name": c, "persistentVolumeClaim": {"claimName": c}} for c in claims],
        "volumeMounts": [{"name": claim, "mountPath": path} for claim, path in claims.items()],
    }


def shell(deployment, script):
    return kubectl("exec", f"deployment/{deployment}", "--", "sh", "-c", script).strip()


def administer(words):
    return shell("fedq-coordinator", f"cd /jobs/trained && fedq {words}")


def rolled_out(*deployments):
    for each in deployments:
        kubectl("rollout", "status", f"deployment/{each}", WAIT)


def add_site(name, more=""):
    """As the docs do it. The workers wait for this Secret."""
    rolled_out("fedq-coordinator")
    adding = f"fedq site add {name} --out /tmp/{name}.toml >&2 && cat /tmp/{name}.toml"
    text = f"{shell('fedq-coordinator', adding)}\n{more}"
    kubectl("create", "secret", "generic", name, f"--from-literal=site.toml={text}")
    rolled_out("fedq-worker")


def pods(role):
    found = objects("pods", f"--selector=app.kubernetes.io/component={role}")
    return {pod["metadata"]["name"] for pod in found if "deletionTimestamp" not in pod["metadata"]}


def coordinator_values(folder, jobs):
    provide("fedq-coordinator", new_folder(folder / "state"))
    own = {"brokerSecret": {"name": "broker"}}
    return SMALL | own | mounting({claimed("jobs", jobs): "/jobs"})


def released_chart(folder):
    return folder.parent / "release/deploy/helm/fedq"


def install_the_last_release(folder, job):
    variables = {"FEDQ_ALLOW": "gated:Gated", "FEDQ_PATH": "/jobs/trained"}
    worker = {
        "siteSecret": {"name": "pool"},
        "replicas": 1,
        "graceSeconds": 2,
        "env": [{"name": name, "value": value} for name, value in variables.items()],
    }
    values = {
        "image": "localhost/fedq:release",
        "coordinator": coordinator_values(folder, job.folder.parent),
        "worker": SMALL | worker | mounting({"jobs": "/jobs", claimed("gate", job.gate): "/gate"}),
    }
    helm("install", "fedq", values=values, chart=released_chart(folder))
    add_site("pool")


async def test_scaling_deleting_pods_and_upgrading_in_mid_run_change_no_bit(node_folder, jobs):
    job, unbroken = GatedJob(jobs / "trained"), GatedJob(jobs / "unbroken")
    install_the_last_release(node_folder, job)
    alone = "unset FEDQ_BROKER FEDQ_METRICS; fedq run job.toml --out=out"
    shell("fedq-coordinator", f"cd /jobs/unbroken; {alone}")
    run = administer("submit job.toml")
    job.allow(rounds=1)
    (first,) = await job.halted(workers=1)

    more = {"worker": {"replicas": 3}}
    helm("upgrade", "fedq", "--reuse-values", values=more, chart=released_chart(node_folder))
    assert await job.halted(workers=3) == pods("worker")
    job.allow(rounds=1)
    await job.halted(workers=3)

    kubectl("delete", "pod", first, "--grace-period=1")
    assert await job.halted(workers=3) == pods("worker") - {first}
    kubectl("delete", "pod", *pods("coordinator"))
    job.allow(rounds=2)
    before = await job.halted(workers=3)

    # This flag hides the newer chart's defaults from it.
    helm("upgrade", "fedq", "--reuse-values", values={"image": "localhost/fedq:checkout"})
    rolled_out("fedq-coordinator", "fedq-worker")
    job.allow(rounds=1)
    assert await job.halted(workers=3) == pods("worker") - before

    job.allow(rounds=job.ROUNDS)
    administer(f"status {run} --watch")
    administer(f"export {run} --out=out")
    assert len(job.history) == job.ROUNDS
    assert job.bits == unbroken.bits
    statuses = [pod["status"]["containerStatuses"][0] for pod in objects("pods")]
    assert [each["name"] for each in statuses if each["restartCount"]] == []


async def test_a_site_trains_under_openshifts_ids_and_finds_gkes_driver(node_folder, jobs):
    job = GatedJob(jobs / "trained")
    del job.tables["model"]["form"]
    job.tables["data"] = {"sites": ["north"], "dataset": "scans"}
    job.change(rounds=2)
    scans, kept, driver = (new_folder(node_folder / name) for name in ("scans", "kept", "driver"))
    examples = Path(shutil.copy(job.folder / "0.npz", scans))
    os.chown(examples, 0, DATAS_GROUP)
    examples.chmod(0o640)
    shutil.copy(next(Path("/usr/lib").glob("*/libz.so.1")), driver / "libdriver.so.1")
    # As OpenShift fills them in.
    ids = {"runAsUser": OPENSHIFTS_USER, "runAsGroup": None, "fsGroup": OPENSHIFTS_USER}
    coordinator = coordinator_values(node_folder, jobs) | {"podSecurityContext": ids}
    worker = SMALL | mounting({claimed("driver", driver): "/usr/local/nvidia/lib64"})
    worker |= {
        "siteSecret": {"name": "north"},
        "replicas": 1,
        "dataClaim": claimed("scans", scans),
        "stateClaim": claimed("kept", kept),
        "podSecurityContext": ids | {"supplementalGroups": [DATAS_GROUP]},
    }
    values = {"image": "localhost/fedq:checkout", "coordinator": coordinator, "worker": worker}

    helm("install", "fedq", values=values)
    add_site("north", '[datasets.scans]\ntrain = "data/0.npz"\n')
    run = json.loads(administer("submit job.toml --watch --json"))

    assert [record["clients"] for record in run["history"]] == [["north"], ["north"]]
    assert (kept / "runs" / run["id"]).stat().st_uid == OPENSHIFTS_USER
    shell("fedq-worker", """python3 -c 'import ctypes; ctypes.CDLL("libdriver.so.1")' """)
    shell("fedq-worker", "fedq doctor")  # As the chart's notes advise.
