"""fedq on the workload: a local RabbitMQ, a coordinator, and worker processes."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import ArrayLike
from safetensors.numpy import load_file

from fedq_common.signing import SigningKey, create_key
from peers.deployment import Deployment
from peers.driver import Driver
from peers.environments import install_rabbitmq
from peers.trial import Trial


class Fedq(Driver):
    def __init__(self, *, shared_folder: bool) -> None:
        self._shared_folder = shared_folder
        self.title = "fedq (shared folder)" if shared_folder else "fedq (RabbitMQ)"

    def install(self) -> None:
        install_rabbitmq()

    def launch(self, deployment: Deployment) -> None:
        trial, folder = deployment.trial, deployment.folder
        _write_job(trial, folder, f'train = "train.npz", clients = {trial.clients}')
        options = ["--out=out", "--broker=local", f"--workers={trial.workers}", "--device=cpu"]
        if self._shared_folder:
            options.append(f"--blob-store={folder / 'store'}")
        deployment.start("server", sys.executable, "-m", "fedq", "run", "job.toml", *options)

    def has_saved(self, deployment: Deployment) -> bool:
        # Not the command's end: unloading torch pages in memory that no round needed.
        return (deployment.folder / "out" / "model.safetensors").exists()

    def final_weights(self, folder: Path) -> Mapping[str, ArrayLike]:
        return load_file(folder / "out" / "model.safetensors")

    def watched(self, deployment: Deployment) -> dict[str, list[psutil.Process]]:
        """The workers and the broker are the coordinator's children."""
        family = deployment.family("server")
        return {"server": family[:1], "broker": [*filter(_is_erlang, family)]}


class FedqAtSites(Fedq):
    """Each client is a private site with one worker."""

    def __init__(self, *, is_masked: bool) -> None:
        self._is_masked = is_masked
        self.title = "fedq (secure aggregation)" if is_masked else "fedq (plain)"

    def launch(self, deployment: Deployment) -> None:
        trial, folder = deployment.trial, deployment.folder
        names = [f"site-{number}" for number in range(trial.clients)]
        _write_job(trial, folder, f'sites = {names}, dataset = "zeros"')
        if self._is_masked:
            with (folder / "job.toml").open("a") as job:
                job.write("secure_aggregation = true\n")
        for name in names:
            create_key(folder / f"{name}.key")
        keys = {name: SigningKey(folder / f"{name}.key").public for name in names}
        peers = ", ".join(f'{name} = "{key}"' for name, key in keys.items())
        for name in names:
            secure = (
                f'key = "{name}.key"\n[secure_aggregation]\nmin_sites = 3\npeers = {{ {peers} }}'
            )
            (folder / f"{name}.toml").write_text(
                f'name = "{name}"\nstate = "{name}"\ndatasets.zeros.train = "train.npz"\n'
                f'policy.allow = ["workload:build"]\n{secure * self._is_masked}\n'
            )
        options = (
            "--out=out",
            "--broker=local",
            "--device=cpu",
            *(f"--site={k}.toml" for k in names),
        )
        deployment.start("server", sys.executable, "-m", "fedq", "run", "job.toml", *options)


def _is_erlang(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.name().startswith("beam")
    return False


def _write_job(trial: Trial, folder: Path, data: str) -> None:
    shape = (784,) if trial.model == "tiny" else (3, 32, 32)
    x, y = np.zeros((trial.clients, *shape), "f4"), np.zeros(trial.clients, "i8")
    np.savez(folder / "train.npz", x=x, y=y)
    (folder / "job.toml").write_text(
        f"rounds = {trial.rounds}\n"
        f'model = {{ factory = "workload:build", args.name = "{trial.model}", form = "recipe" }}\n'
        f"data = {{ {data} }}\n"
        'strategy = "add_one"\n'
        "round.clients_per_task = 1\n"
    )
    # The least that makes a strategy look installed.
    (package := folder / "add_one-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: add-one\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[fedq.strategies]\nadd_one = add_one:AddOne\n")
