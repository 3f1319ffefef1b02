"""What the benchmark must know of a system."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

import psutil
from numpy.typing import ArrayLike

from peers.deployment import Deployment


class Driver(ABC):
    title: str
    # What its clients add to every weight, in units of the trial's step.
    step = 1

    @abstractmethod
    def install(self) -> None:
        """The only step that may use the network."""

    @abstractmethod
    def launch(self, deployment: Deployment) -> None:
        """Starts a process named "server", which adds a line to the history after each round."""

    @abstractmethod
    def final_weights(self, folder: Path) -> Mapping[str, ArrayLike]: ...

    def has_saved(self, deployment: Deployment) -> bool:
        """Whether the final weights are on disk. Asked only after the last round."""
        return True

    def watched(self, deployment: Deployment) -> dict[str, list[psutil.Process]]:
        """The processes whose memory counts, under the field of `Measurement` that it goes to."""
        return {"server": deployment.family("server")}
