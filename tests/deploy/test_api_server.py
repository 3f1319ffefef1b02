"""The chart, installed on a real Kubernetes API server. There is no node, so no pod starts."""

import pytest

from deploy.cluster import api_server, create, kubectl, objects
from deploy.rig import helm, run

pytestmark = pytest.mark.slow

VALUES = {
    "image": "registry.example/fedq:cuda",
    "coordinator": {"brokerSecret": {"name": "broker"}, "sites": ["north"], "admins": ["ops"]},
    "worker": {"siteSecret": {"name": "north"}, "dataClaim": "a", "stateClaim": "b", "gpus": 2},
}


@pytest.fixture
async def _api_server(tmp_path, monkeypatch):
    async with api_server(tmp_path, monkeypatch):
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
        create("Pod", name, template["spec"], "--dry-run=server")
    (claim,) = objects("persistentvolumeclaims")
    run("helm", "uninstall", "fedq")
    assert not objects("deployments")
    helm("install", "fedq", values=VALUES)
    (again,) = objects("persistentvolumeclaims")
    assert again["metadata"]["uid"] == claim["metadata"]["uid"]
    assert "deletionTimestamp" not in again["metadata"]
