"""The chart, installed on a real Kubernetes API server. There is no node, so no pod starts."""

import json
import secrets
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from deploy.rig import helm, missing, run
from fedq._broker.node import _free_port
from support.processes import until

pytestmark = pytest.mark.slow

VALUES = {
    "image": "registry.example/fedq:cuda",
    "coordinator": {"brokerSecret": {"name": "broker"}, "sites": ["north"], "admins": ["ops"]},
    "worker": {"siteSecret": {"name": "north"}, "dataClaim": "a", "stateClaim": "b", "gpus": 2},
}


def kubectl(*words, **options):
    return run("kubectl", *words, **options)


def objects(kind):
    return json.loads(kubectl("get", kind, "--output=json"))["items"]


@pytest.fixture
async def _api_server(tmp_path, monkeypatch):
    for program in ("etcd", "kube-apiserver", "kubectl"):
        if not shutil.which(program):
            missing(f"{program}, which conda-forge has")
    token, port = secrets.token_hex(16), _free_port()
    (tmp_path / "tokens.csv").write_text(f"{token},admin,1,system:masters")
    run("openssl", "genrsa", "-out", tmp_path / "key.pem")
    etcd = ["etcd", "--listen-peer-urls=unix://peers:0"]
    etcd += [f"--{verb}-client-urls=unix://etcd:0" for verb in ("listen", "advertise")]
    server = f"""kube-apiserver --etcd-servers=unix://etcd:0 --cert-dir=. --secure-port={port}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --token-auth-file=tokens.csv --service-account-issuer=test
        --service-account-key-file=key.pem --service-account-signing-key-file=key.pem"""
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    for words in (
        f"set-cluster test --server=https://127.0.0.1:{port} --insecure-skip-tls-verify",
        f"set-credentials admin --token={token}",
        "set-context test --cluster=test --user=admin",
        "use-context test",
    ):
        kubectl("config", *words.split())
    probe = ["kubectl", "get", "--raw=/api/v1/namespaces/default"]
    with ExitStack() as running:
        for command in (etcd, server.split()):
            running.callback(running.enter_context(subprocess.Popen(command, cwd=tmp_path)).kill)
        await until(lambda: subprocess.run(probe, capture_output=True).returncode == 0)
        yield


@pytest.mark.usefixtures("_api_server")
async def test_pods_are_admitted_as_restricted_and_the_volume_outlives_the_release():
    kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
    kubectl("create", "serviceaccount", "default")
    assert "violates PodSecurity" in kubectl("run", "lax", "--image=any", status=1)

    helm("install", "fedq", values=VALUES)

    pods = {its["metadata"]["name"]: its["spec"]["template"] for its in objects("deployments")}
    assert pods.keys() == {"fedq-coordinator", "fedq-worker"}
    for name, template in pods.items():
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}}
        created = json.dumps(pod | {"spec": template["spec"]})
        kubectl("create", "--dry-run=server", "--filename=-", input=created)
    (claim,) = objects("persistentvolumeclaims")
    run("helm", "uninstall", "fedq")
    assert not objects("deployments")
    helm("install", "fedq", values=VALUES)
    (again,) = objects("persistentvolumeclaims")
    assert again["metadata"]["uid"] == claim["metadata"]["uid"]
    assert "deletionTimestamp" not in again["metadata"]
