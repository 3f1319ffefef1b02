"""Run the Helm chart on a real kubelet, where no cluster and no image registry can be reached.

Builds the image of this checkout and of the last release, and starts containerd in namespaces that
have no network. The machine's cgroups and kernel settings are read-only there, so pods get no
resource limits. Run it as root with .venv's Python, after
`apt-get install buildah containerd containernetworking-plugins debootstrap iproute2 runc`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import programs
from environment import ROOT
from private_engine import (
    CACHE,
    CONTEXT,
    KUBERNETES,
    SLOW,
    UNSHARE,
    WHEELS,
    daemon,
    download,
    run,
)

LAST_RELEASE = "7700e78"
TESTS = [*SLOW, "tests/deploy/test_cluster.py"]
NODE = CACHE / "node"  # Emptied at each start.
CTR = ["ctr", "--address=/run/containerd/containerd.sock", "--namespace=k8s.io"]
BUILDAH = ["buildah", f"--root={CACHE / 'images'}", "--storage-driver=overlay"]
# The kubelet does not start until it has read these, or has set them for the whole machine.
KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
CONTAINERD = f"""
version = 2
root = "{NODE}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:latest"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{NODE}/cni" }}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = "{NODE}/runc" }}
"""
BRIDGE = {
    "type": "bridge",
    "bridge": "pods",
    "isGateway": True,
    "ipam": {"type": "host-local", "subnet": "10.88.0.0/24"},
}


def shield_the_machine() -> None:
    """Each of these mounts exists only in this script's namespace."""
    for folder in ("/run", "/var/lib", "/var/log"):
        run("mount", "-t", "tmpfs", "tmpfs", folder)
    for line in Path("/proc/mounts").read_text().splitlines():
        if (place := line.split()[1]).startswith("/sys/fs/cgroup"):
            run("mount", "-o", "remount,bind,ro", place)
    for folder in ("/proc/sys/kernel", "/proc/sys/vm"):
        run("mount", "--bind", "-o", "ro", folder, folder)
    for name, value in KERNEL_SETTINGS.items():
        (copy := Path("/run", name.replace("/", "."))).write_text(f"{value}\n")
        run("mount", "--bind", copy, f"/proc/sys/{name}")


@contextmanager
def runtime() -> Iterator[None]:
    run("ip", "link", "set", "lo", "up")
    run("ip", "link", "add", "pods", "up", "type", "bridge")
    run("ip", "address", "add", "10.88.0.1/24", "dev", "pods")
    (NODE / "cni").mkdir()
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [BRIDGE]}
    (NODE / "cni/pods.conflist").write_text(json.dumps(network))
    # In this mode runc does without cgroups.
    (NODE / "runc").write_text('#!/bin/sh\nexec runc --rootless=true "$@"\n')
    (NODE / "runc").chmod(0o755)
    (NODE / "containerd.toml").write_text(CONTAINERD)
    containerd = ["containerd", f"--config={NODE}/containerd.toml"]
    with daemon(containerd, NODE / "containerd.log", probe=[*CTR, "version"]):
        yield


def add_image(name: str, context: Path, recipe: Path, *options: str) -> None:
    build = ["build", "--quiet", "--layers", "--isolation=chroot", f"--file={recipe}"]
    run(*BUILDAH, *build, f"--tag={name}", *options, context)
    archive = NODE / "image.tar"
    run(*BUILDAH, "push", "--quiet", name, f"docker-archive:{archive}:localhost/{name}")
    run(*CTR, "images", "import", archive)
    archive.unlink()


def add_images(release: str) -> None:
    for stage in ("python", "pause", "rabbitmq"):
        add_image(stage, CONTEXT, ROOT / "tests/deploy/stand-ins.Dockerfile", f"--target={stage}")
    run("git", "archive", f"--output={NODE}/release.tar", release)
    shutil.unpack_archive(NODE / "release.tar", NODE / "release")
    shutil.copytree(ROOT / WHEELS, NODE / "release" / WHEELS)
    offline = "--build-arg=BASE_IMAGE=localhost/python", f"--build-arg=WHEELS={WHEELS}"
    for tag, source in {"release": NODE / "release", "checkout": ROOT}.items():
        add_image(f"fedq:{tag}", source, source / "deploy/Dockerfile", *offline)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", default="torch", help="a requirement, or a CPU wheel's path")
    parser.add_argument("--release", default=LAST_RELEASE, help="the commit to upgrade from")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("command", nargs="*", default=TESTS, help="after --; default: the tests")
    options = parser.parse_args()
    if not options.inside:
        needed = ["buildah", "containerd", "/usr/lib/cni/bridge", "debootstrap", "ip", "runc"]
        if os.geteuid() or not all(map(shutil.which, needed)):
            sys.exit(__doc__)
        download(options.torch)
        programs.install(CACHE / "kubernetes", *KUBERNETES, "kubernetes-node=1.34")
        shutil.rmtree(NODE, ignore_errors=True)
        NODE.mkdir()
        os.execvp("unshare", [*UNSHARE, sys.executable, __file__, "--inside", *sys.argv[1:]])
    if os.getpid() != 1:
        sys.exit("--inside is only for this script's own namespaces")
    shield_the_machine()
    with runtime():
        add_images(options.release)
        path = f"{CACHE / 'kubernetes/bin'}{os.pathsep}{os.environ['PATH']}"
        # With CI set, a test that would skip fails instead.
        environment = os.environ | {"PATH": path, "PRIVATE_NODE": str(NODE), "CI": "true"}
        sys.exit(subprocess.call(options.command, cwd=ROOT, env=environment))


if __name__ == "__main__":
    main()
