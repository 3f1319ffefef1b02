"""Kubernetes's own programs, started for one test."""

import json
import secrets
import shutil
import subprocess
from contextlib import ExitStack, asynccontextmanager

from deploy.rig import missing, run
from fedq._broker.node import _free_port
from support.processes import until


def kubectl(*words, **options):
    return run("kubectl", *words, **options)


def objects(kind, *filters):
    return json.loads(kubectl("get", kind, *filters, "--output=json"))["items"]


def create(kind, name, spec, *options):
    described = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
    kubectl("create", "--filename=-", *options, input=json.dumps(described))


@asynccontextmanager
async def serving(folder, commands, *, probe):
    """Until the end of the block. Each logs to a file in the folder."""
    with ExitStack() as running:
        for words in map(str.split, commands):
            if not shutil.which(words[0]):
                missing(f"{words[0]}, which conda-forge has")
            log = running.enter_context((folder / f"{words[0]}.log").open("w"))
            process = subprocess.Popen(words, cwd=folder, stdout=log, stderr=log)
            running.callback(running.enter_context(process).kill)
        asking = ["kubectl", *probe.split()]
        await until(lambda: subprocess.run(asking, capture_output=True).returncode == 0)
        yield


def api_server(folder, monkeypatch):
    """It has no node. kubectl and helm now speak to it, and to no cluster of the user's."""
    token, port = secrets.token_hex(16), _free_port()
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters")
    run("openssl", "genrsa", "-out", folder / "key.pem")
    etcd = """etcd --listen-peer-urls=unix://peers:0
        --listen-client-urls=unix://etcd:0 --advertise-client-urls=unix://etcd:0"""
    server = f"""kube-apiserver --etcd-servers=unix://etcd:0 --cert-dir=. --secure-port={port}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --token-auth-file=tokens.csv --service-account-issuer=test
        --service-account-key-file=key.pem --service-account-signing-key-file=key.pem
        --kubelet-preferred-address-types=InternalIP"""
    monkeypatch.setenv("KUBECONFIG", str(folder / "config"))
    for words in (
        f"set-cluster test --server=https://127.0.0.1:{port} --insecure-skip-tls-verify",
        f"set-credentials admin --token={token}",
        "set-context test --cluster=test --user=admin",
        "use-context test",
    ):
        kubectl("config", *words.split())
    return serving(folder, [etcd, server], probe="get --raw=/api/v1/namespaces/default")


def node(folder):
    """A kubelet and its controllers. Only for the namespaces of scripts/private_cluster.py."""
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "protectKernelDefaults": True,
        "oomScoreAdj": 0,
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "resolvConf": "",
        "volumePluginDir": str(folder / "plugins"),
        # No image could be pulled again, however full the disk.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"nodefs.available": "1Gi"},
    }
    (folder / "kubelet.json").write_text(json.dumps(settings))
    alone = "--kubeconfig=config --leader-elect=false --secure-port=0"
    kubelet = f"""kubelet --kubeconfig=config --config=kubelet.json --root-dir={folder}/kubelet
        --hostname-override=node --node-ip=10.88.0.1"""
    controllers = f"kube-controller-manager {alone} --flex-volume-plugin-dir={folder}/plugins"
    commands = [controllers, f"kube-scheduler {alone}", kubelet]
    return serving(folder, commands, probe="wait node/node --for=condition=Ready --timeout=1s")
