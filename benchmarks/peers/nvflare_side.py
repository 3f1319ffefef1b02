"""NVIDIA FLARE on the workload, provisioned as a proof of concept, which has mutual TLS."""

from collections.abc import Mapping
from pathlib import Path

from numpy.typing import ArrayLike

from peers.deployment import Deployment
from peers.driver import Driver
from peers.environments import Environment

NVFLARE = Environment("nvflare", "2.9.0", borrows_torch=True)
_PORT = 8002


class NvFlare(Driver):
    title = "NVFlare"

    def install(self) -> None:
        NVFLARE.install()

    def launch(self, deployment: Deployment) -> None:
        clients, workspace = deployment.trial.clients, deployment.folder / "workspace"
        deployment.activate(NVFLARE.folder, NVFLARE_POC_WORKSPACE=str(workspace))
        deployment.start("provision", "nvflare", "poc", "prepare", "-n", str(clients))
        deployment.wait_until(lambda: deployment.has_ended("provision"), "the start-up kits")
        (kits,) = workspace.glob("*/prod_00")

        def start(name: str) -> None:
            # Without --once, the script would stay as a watchdog.
            deployment.start(name, "bash", kits / name / "startup" / "sub_start.sh", "--once")

        start("server")
        deployment.start("admin", "python", "-m", "nvflare_admin", *kits.glob("admin@*"))
        deployment.wait_for_port(_PORT)
        for number in range(1, clients + 1):
            start(f"site-{number}")

    def final_weights(self, folder: Path) -> Mapping[str, ArrayLike]:
        import torch  # Not at the top, where it would slow the start of every trial.

        (file,) = folder.glob("workspace/**/app_server/FL_global_model.pt")
        saved = torch.load(file, weights_only=True)["model"]
        return {name.removeprefix("inner."): tensor.numpy() for name, tensor in saved.items()}
