"""Flower on the workload, in its two kinds of deployment. Neither uses TLS or torch."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from peers.deployment import APPS, Deployment
from peers.driver import Driver
from peers.environments import Environment

FLOWER = Environment("flwr", "1.42.0")
_SILENCE = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
_CONTROL_PORT = 8000  # The SuperLink's default
_FIRST_NODE_PORT = 9200
_FAST_PORT = 8090

_PROJECT = """
project = { name = "wire", version = "1.0.0", dependencies = [] }

[tool.flwr.app]
publisher = "fedq"
components = { serverapp = "flower_app:server_app", clientapp = "flower_app:client_app" }
"""
_CONNECTION = f"""
[superlink]
default = "loopback"
loopback = {{ address = "127.0.0.1:{_CONTROL_PORT}", insecure = true }}
"""


class _Flower(Driver):
    def install(self) -> None:
        FLOWER.install()

    def has_saved(self, deployment: Deployment) -> bool:
        return (deployment.folder / "final.npz").exists()

    def final_weights(self, folder: Path) -> Mapping[str, ArrayLike]:
        return np.load(folder / "final.npz")


class FlowerSuperLink(_Flower):
    title = "Flower (SuperLink)"
    app = "flower_app.py"

    def launch(self, deployment: Deployment) -> None:
        app = deployment.folder / "app"
        app.mkdir()
        shutil.copy(APPS / self.app, app / "flower_app.py")
        (app / "pyproject.toml").write_text(_PROJECT)
        (deployment.folder / "config.toml").write_text(_CONNECTION)

        def start(name: str, *command: str) -> None:
            # Processes that share a home would install the app over one another.
            deployment.start(name, *command, FLWR_HOME=str(deployment.folder / name))

        deployment.activate(FLOWER.folder, **_SILENCE)
        offline = "--disable-runtime-dependency-installation"
        start("server", "flower-superlink", "--insecure", offline)
        deployment.wait_for_port(_CONTROL_PORT)
        for client in range(deployment.trial.clients):
            ports = f"--superlink=127.0.0.1:{_CONTROL_PORT}", f"--port={_FIRST_NODE_PORT + client}"
            start(f"client-{client}", "flower-supernode", "--insecure", *ports)
        deployment.start("submit", "flwr", "run", app, "--stream", FLWR_HOME=str(deployment.folder))


class FlowerSecAggPlus(FlowerSuperLink):
    title = "Flower (SecAgg+)"
    app = "flower_secagg.py"


class FlowerFastPath(_Flower):
    title = "Flower (deprecated fast path)"

    def launch(self, deployment: Deployment) -> None:
        deployment.activate(FLOWER.folder, **_SILENCE)
        program = "python", "-m", "flower_fast"
        deployment.start("server", *program, "server", str(_FAST_PORT))
        deployment.wait_for_port(_FAST_PORT)
        for client in range(deployment.trial.clients):
            deployment.start(f"client-{client}", *program, "client", str(_FAST_PORT))
