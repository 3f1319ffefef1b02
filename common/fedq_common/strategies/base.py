"""A strategy is only its mathematics: a local half, a server half, and state kept for it."""

from typing import Protocol

from torch import Tensor

from fedq_common.tensors import Tensors
from fedq_protos.settings import Settings


class Client(Protocol):
    """One client in one round, on a worker. Tensors are keyed by parameter name."""

    @property
    def weights(self) -> Tensors:
        """The parameters as they are now."""

    def train(self) -> None:
        """Take the round's optimizer steps."""


class Updates(Protocol):
    """The same slice of the same tensor from each of a round's clients."""

    def mean(self) -> Tensor:
        """Weighted by examples."""


class Strategy(Settings):
    """Fields are the parameters that a job may set."""

    def local_update(self, client: Client) -> Tensors:
        """Do the client's work, and return what it uploads."""
        raise NotImplementedError

    def combine(self, updates: Updates) -> Tensor:
        return updates.mean()
