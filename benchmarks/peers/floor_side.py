"""The floor: a bare aio-pika script that moves the same bytes through the same broker."""

import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from peers.deployment import Deployment
from peers.driver import Driver
from peers.environments import install_rabbitmq


class BareAioPika(Driver):
    title = "Bare aio-pika"
    step = 0

    def install(self) -> None:
        install_rabbitmq()

    def launch(self, deployment: Deployment) -> None:
        broker = "broker", "--dir=broker", "--no-http-api"
        deployment.start("broker", sys.executable, "-m", "fedq", *broker)
        log = deployment.folder / "logs" / "broker.log"
        deployment.wait_until(lambda: "broker ready" in log.read_text(), "the broker")
        url = next(line for line in log.read_text().splitlines() if line.startswith("amqp://"))
        for name in ("server", *(f"client-{n}" for n in range(deployment.trial.clients))):
            deployment.start(name, sys.executable, "-m", "bare_aio_pika", name, url)

    def has_saved(self, deployment: Deployment) -> bool:
        return (deployment.folder / "final.npz").exists()

    def final_weights(self, folder: Path) -> Mapping[str, ArrayLike]:
        return np.load(folder / "final.npz")
