"""Run the container tests where no image registry can be reached.

Builds stand-ins for the public images from Debian and conda-forge, and starts a Docker engine of
its own in namespaces that have no network. Run it as root with .venv's Python, after
`apt-get install docker.io debootstrap iproute2`.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import programs
from environment import ROOT
from platformdirs import user_cache_path

CACHE = user_cache_path("fedq") / "private-engine"
CONTEXT = CACHE / "context"
WHEELS = "deploy/wheels/private-engine"
STAND_INS = {"BASE_IMAGE": "python", "RABBITMQ_IMAGE": "rabbitmq", "PROMETHEUS_IMAGE": "prometheus"}
# Whatever runs in a process namespace ends with it, however this script ends.
UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
KUBERNETES = ["kubernetes-helm", "kubernetes-client=1.34", "kubernetes-server=1.34", "etcd"]
SLOW = [sys.executable, "-m", "pytest", "-m", "slow"]
TESTS = [*SLOW, "tests/deploy", "--ignore=tests/deploy/test_cluster.py"]


def run(*command: str | Path) -> None:
    subprocess.run(command, cwd=ROOT, check=True)


def succeeds(*command: str) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0


@contextmanager
def daemon(command: list[str], log: Path, *, probe: list[str]) -> Iterator[None]:
    with log.open("w") as file:
        process = subprocess.Popen(command, stderr=file)
    try:
        while not succeeds(*probe):
            if process.poll() is not None:
                sys.exit(f"{command[0]} did not start. See {log}")
            time.sleep(0.2)
        yield
    finally:
        process.terminate()
        process.wait()


def download(torch: str) -> None:
    """What the images are built from, for when the network is gone."""
    if not (CONTEXT / "debian").exists():
        draft = CACHE / "unfinished"
        shutil.rmtree(draft, ignore_errors=True)
        CONTEXT.mkdir(parents=True, exist_ok=True)
        run("debootstrap", "--variant=minbase", "--include=python3-venv", "bookworm", draft)
        draft.rename(CONTEXT / "debian")
    servers = ["rabbitmq-server>=4.2,<5", "prometheus"]
    programs.install(CONTEXT / "servers", *servers, runs_at=Path("/opt/servers"))
    for_bookworm = ["--python-version=3.11", "--only-binary=:all:", f"--dest={WHEELS}"]
    wanted = [".[privacy]", "hatchling", torch]
    run(sys.executable, "-m", "pip", "download", "--quiet", *for_bookworm, *wanted)


@contextmanager
def engine() -> Iterator[None]:
    run("ip", "link", "set", "lo", "up")
    run("mount", "-t", "tmpfs", "tmpfs", "/run")  # Hides the sockets of the machine's own engine.
    plugins = Path("/run/client/cli-plugins")
    plugins.mkdir(parents=True)
    (plugins / "docker-compose").symlink_to(CACHE / "clients/bin/docker-compose")
    os.environ.pop("DOCKER_CONTEXT", None)
    os.environ.update(
        PATH=f"{CACHE / 'clients/bin'}{os.pathsep}{os.environ['PATH']}",
        DOCKER_CONFIG=str(plugins.parent),
        DOCKER_HOST="unix:///run/private-engine.sock",
        TESTCONTAINERS_HOST_OVERRIDE="127.0.0.1",
        TESTCONTAINERS_RYUK_DISABLED="true",
    )
    Path("/run/daemon.json").write_text("{}")
    places = [f"--host={os.environ['DOCKER_HOST']}", f"--data-root={CACHE / 'engine'}"]
    dockerd = ["dockerd", *places, "--config-file=/run/daemon.json", "--iptables=false"]
    with daemon(dockerd, CACHE / "engine.log", probe=["docker", "version"]):
        yield


def remove_leftovers() -> None:
    """An interrupted run's containers would restart with the engine."""
    if containers := subprocess.check_output(["docker", "ps", "--all", "--quiet"], text=True):
        run("docker", "rm", "--force", *containers.split())
    for kind in ("network", "volume"):
        run("docker", kind, "prune", "--force")


def build_stand_ins() -> None:
    """Unless they are there already: even a cached build takes a minute to read its context."""
    recipe = (ROOT / "tests/deploy/stand-ins.Dockerfile").read_bytes()
    (CONTEXT / "Dockerfile").write_bytes(recipe)
    version = hashlib.sha256(recipe + (CONTEXT / "servers/installed").read_bytes()).hexdigest()
    for variable, stage in STAND_INS.items():
        os.environ[variable] = image = f"stand-in/{stage}:{version[:12]}"
        if not succeeds("docker", "image", "inspect", image):
            run("docker", "build", "--quiet", f"--target={stage}", f"--tag={image}", CONTEXT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", default="torch", help="a requirement, or a CPU wheel's path")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("command", nargs="*", default=TESTS, help="after --; default: the tests")
    options = parser.parse_args()
    if not options.inside:
        if os.geteuid() or not all(map(shutil.which, ["dockerd", "debootstrap", "ip"])):
            sys.exit(__doc__)
        download(options.torch)
        # Later Docker clients refuse Debian's engine as too old.
        programs.install(CACHE / "clients", "docker-cli<29", "docker-compose<3", *KUBERNETES)
        os.execvp("unshare", [*UNSHARE, sys.executable, __file__, "--inside", *sys.argv[1:]])
    with engine():
        remove_leftovers()
        build_stand_ins()
        # With CI set, a test that would skip fails instead.
        environment = os.environ | {"WHEELS": WHEELS, "CI": "true"}
        sys.exit(subprocess.call(options.command, cwd=ROOT, env=environment))


if __name__ == "__main__":
    main()
