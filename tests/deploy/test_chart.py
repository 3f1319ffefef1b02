"""The Helm chart, linted and rendered. No cluster is involved."""

import math

import pytest
from yarl import URL

from deploy.rig import helm, options_of, pod_of, rendered, variables_of

pytestmark = pytest.mark.processes

SECRETS = {"rabbit-default-user": {"connection_string": "amqp://a:b@rabbit/"}}
OPERATORS = {"name": "rabbit-default-user", "key": "connection_string"}
SITE = {"siteSecret": {"name": "north"}, "dataClaim": "scans", "stateClaim": "ledger"}


def values(coordinator=(), workers=()):
    return {
        "image": "registry.example/fedq:cpu",
        "coordinator": {"brokerSecret": OPERATORS} | dict(coordinator),
        "worker": {"siteSecret": {"name": "pool"}} | dict(workers),
    }


def options(deployment):
    _, container = pod_of(deployment)
    return options_of(container["args"], variables_of(container, SECRETS))


def mounted(deployment):
    pod, container = pod_of(deployment)
    volumes = {volume.pop("name"): volume for volume in map(dict, pod["volumes"])}
    return {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}


@pytest.fixture(scope="module")
def platform():
    coordinator = {"admins": ["ops", "ada"], "sites": ["north"], "storage": {"className": "ssd"}}
    workers = {"gpus": 2, "graceSeconds": 600, "autoscaling": {"enabled": True, "minReplicas": 0}}
    return rendered(values(coordinator, workers | {"image": "registry.example/fedq:cuda"}))


def test_one_coordinator_has_its_state_on_a_volume_that_outlives_the_release(platform):
    deployment = platform["Deployment", "coordinator"]
    claim, given = platform["PersistentVolumeClaim", "coordinator"], options(deployment)

    assert (deployment["spec"]["replicas"], deployment["spec"]["strategy"]["type"]) == (
        1,
        "Recreate",
    )
    state = mounted(deployment)[str(given["--state"])]
    assert state["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert claim["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
    assert claim["spec"]["storageClassName"] == "ssd"
    assert given["--broker"] == "amqp://a:b@rabbit/"
    assert (list(given["--admin"]), list(given["--site"])) == (["ops", "ada"], ["north"])


def test_workers_get_gpus_time_to_drain_and_only_the_pools_credentials(platform):
    deployment = platform["Deployment", "worker"]
    (pod, container), given = pod_of(deployment), options(deployment)

    assert container["image"] == "registry.example/fedq:cuda"
    assert (container["resources"]["limits"], given["--device"]) == ({"nvidia.com/gpu": 2}, "all")
    assert pod["terminationGracePeriodSeconds"] > given["--grace"] == 600
    assert given["--broker"] is None
    assert mounted(deployment)[str(given["--config"])]["secret"]["secretName"] == "pool"


@pytest.mark.parametrize("role", ["coordinator", "worker"])
def test_pods_are_probed_where_they_listen_and_are_restricted(platform, role):
    pod, container = pod_of(platform["Deployment", role])
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    probed = {
        kind: (ports[probe["httpGet"]["port"]], probe["httpGet"]["path"])
        for kind in ("startup", "liveness", "readiness")
        for probe in [container[f"{kind}Probe"]]
    }
    port = int(options(platform["Deployment", role])["--metrics"].removeprefix("0.0.0.0:"))

    assert probed == {
        "startup": (port, "/healthz"),
        "liveness": (port, "/healthz"),
        "readiness": (port, "/readyz"),
    }
    assert pod["enableServiceLinks"] is pod["automountServiceAccountToken"] is False
    assert pod["securityContext"]["runAsNonRoot"]
    assert pod["securityContext"]["runAsUser"] == pod["securityContext"]["fsGroup"] == 10001
    assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
    assert container["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }


def test_keda_alone_sets_the_replicas_from_the_coordinators_backlog(platform):
    scaled, service = (
        platform["ScaledObject", "worker"]["spec"],
        platform["Service", "coordinator"],
    )
    workers, coordinator = platform["Deployment", "worker"], platform["Deployment", "coordinator"]
    (port,) = service["spec"]["ports"]
    (url,) = {URL(trigger["metadata"]["url"]) for trigger in scaled["triggers"]}

    assert scaled["scaleTargetRef"]["name"] == workers["metadata"]["name"]
    assert scaled["minReplicaCount"] == 0
    assert "replicas" not in workers["spec"]
    assert (url.host, url.port) == (f"{service['metadata']['name']}.ml.svc", port["port"])
    assert port["targetPort"] == pod_of(coordinator)[1]["ports"][0]["name"]
    assert service["spec"]["selector"] == coordinator["spec"]["template"]["metadata"]["labels"]
    assert service["spec"]["selector"] != workers["spec"]["template"]["metadata"]["labels"]
    assert url.path == "/backlog/pool"


def pods_wanted(objects, *, waiting, running):
    """As a HorizontalPodAutoscaler counts: the most that any trigger asks for."""
    backlog = {"running": running, "tasks": waiting + running}
    triggers = (its["metadata"] for its in objects["ScaledObject", "worker"]["spec"]["triggers"])
    return max(math.ceil(backlog[t["valueLocation"]] / int(t["targetValue"])) for t in triggers)


@pytest.mark.parametrize(
    ("waiting", "running", "pods"), [(0, 0, 0), (1, 0, 1), (38, 2, 5), (0, 4, 2), (1, 5, 3)]
)
def test_keda_follows_the_backlog_and_keeps_as_many_workers_as_are_busy(
    platform, waiting, running, pods
):
    assert pods_wanted(platform, waiting=waiting, running=running) == pods  # Each has two GPUs.


def test_long_tasks_get_a_worker_each_and_a_slower_way_down():
    behavior = {"scaleDown": {"stabilizationWindowSeconds": 3600}}
    scaling = {"enabled": True, "tasksPerWorker": 1, "behavior": behavior}
    objects = rendered(values(workers={"autoscaling": scaling}))

    assert pods_wanted(objects, waiting=7, running=1) == 8
    advanced = objects["ScaledObject", "worker"]["spec"]["advanced"]
    assert advanced == {"horizontalPodAutoscalerConfig": {"behavior": behavior}}


def test_the_cluster_may_choose_the_ids_and_a_site_may_add_its_datas_group():
    groups = {"podSecurityContext": {"supplementalGroups": [5000], "fsGroup": None}}
    objects = rendered(values({"podSecurityContext": None}, groups))
    coordinator, worker = (
        pod_of(objects["Deployment", role])[0]["securityContext"]
        for role in ("coordinator", "worker")
    )

    assert coordinator.keys() == {"runAsNonRoot", "seccompProfile", "fsGroupChangePolicy"}
    ids = {"runAsUser": 10001, "runAsGroup": 10001, "supplementalGroups": [5000]}
    assert worker == coordinator | ids


def test_values_that_are_reused_from_an_older_chart_keep_its_ids():
    older = values({"podSecurityContext": None}) | {"defaultsVersion": None}
    pod, _ = pod_of(rendered(older)["Deployment", "coordinator"])

    ids = [pod["securityContext"][name] for name in ("runAsUser", "runAsGroup", "fsGroup")]
    assert ids == [10001] * 3


@pytest.mark.parametrize(
    ("workers", "requested"),
    [
        ({}, "5120Mi"),
        ({"gpus": 2, "env": [{"name": "FEDQ_CACHE_MB", "value": "8192"}]}, "18432Mi"),
        ({"resources": {"requests": {"ephemeral-storage": 0}}}, 0),
        # A request above the limit would be refused.
        ({"resources": {"limits": {"ephemeral-storage": "2Gi"}}}, None),
    ],
)
def test_workers_ask_for_the_disk_that_their_caches_fill(workers, requested):
    _, container = pod_of(rendered(values(workers=workers))["Deployment", "worker"])

    assert container["resources"]["requests"].get("ephemeral-storage") == requested
    assert container["resources"]["requests"]["memory"] == "2Gi"


def test_a_site_installs_only_its_workers():
    objects = rendered(values({"enabled": False}, SITE | {"replicas": 0}))

    assert list(objects) == [("Deployment", "worker")]
    assert objects["Deployment", "worker"]["spec"]["replicas"] == 0
    assert mounted(objects["Deployment", "worker"]) == {
        "/site/site.toml": {
            "secret": {"secretName": "north", "items": [{"key": "site.toml", "path": "site.toml"}]}
        },
        "/site/data": {"persistentVolumeClaim": {"claimName": "scans", "readOnly": True}},
        "/site/state": {"persistentVolumeClaim": {"claimName": "ledger"}},
        "/tmp": {"emptyDir": {}},
    }


def test_a_coordinator_alone_on_an_existing_claim():
    objects = rendered(values({"existingClaim": "restored"}, {"enabled": False}))

    assert set(objects) == {("Deployment", "coordinator"), ("Service", "coordinator")}
    state = mounted(objects["Deployment", "coordinator"])["/var/lib/fedq"]
    assert state == {"persistentVolumeClaim": {"claimName": "restored"}}


def test_each_role_takes_its_own_placement_variables_and_volumes():
    placement = {
        "serviceAccountName": "trainer",
        "runtimeClassName": "nvidia",
        "nodeSelector": {"pool": "gpu"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "affinity": {"nodeAffinity": {}},
    }
    extras = {
        "siteSecret": {"name": ""},
        "brokerSecret": OPERATORS,
        "env": [{"name": "FEDQ_CACHE_MB", "value": "7"}],
        "volumes": [{"name": "ca", "configMap": {"name": "ca"}}],
        "volumeMounts": [{"name": "ca", "mountPath": "/ca"}],
    }
    pulling = {"imagePullSecrets": [{"name": "registry"}]}
    objects = rendered(values(workers=placement | extras) | pulling)
    workers, given = objects["Deployment", "worker"], options(objects["Deployment", "worker"])

    assert workers["spec"]["replicas"] == 2
    assert pod_of(workers)[0].items() >= (placement | pulling).items()
    assert not pod_of(objects["Deployment", "coordinator"])[0].keys() & placement.keys()
    assert (given["--broker"], given["--cache-mb"]) == ("amqp://a:b@rabbit/", 7)
    assert mounted(workers)["/ca"] == {"configMap": {"name": "ca"}}


SCALING = {"autoscaling": {"enabled": True}}


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (values(workers={"gpu": 1}), "gpu"),
        (values(workers={"autoscaling": {"maxReplica": 3}}), "maxReplica"),
        (values(workers={"autoscaling": {"behavior": {"scaledown": {}}}}), "scaledown"),
        (values() | {"workers": {}}, "workers"),
        (values() | {"image": ""}, "`image`"),
        (values({"brokerSecret": {}}), "coordinator.brokerSecret.name"),
        (values({"existingClaim": "a", "storage": {"size": "1Ti"}}), "coordinator.storage"),
        (values(workers={"siteSecret": {}}), "worker.siteSecret.name"),
        (values(workers=SITE | {"siteSecret": {}, "brokerSecret": OPERATORS}), "dataClaim"),
        (values(workers=SCALING | {"replicas": 3}), "worker.replicas"),
        (values({"enabled": False}, SCALING), "backlogUrl"),
        (values(workers=SCALING | SITE), "backlogUrl"),
        (values(workers={"autoscaling": {"enabled": True, "minReplicas": 11}}), "minReplicas"),
    ],
)
def test_a_value_that_is_misspelt_missing_or_of_no_effect_is_an_error(given, named):
    assert named in helm("template", "lab", values=given, status=1)
