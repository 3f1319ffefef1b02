"""A strategy is only its mathematics: a local half, a server half, and state kept for it.

Every `Tensors` here is keyed by the names of the model's shared, trainable parameters. Buffers,
frozen tensors and personal layers never reach `local_update` or `server_update`.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor

from fedq_common.tensors import Spec, Tensors
from fedq_protos.job import Job
from fedq_protos.settings import Settings

SCALAR = "scalar"


class Client(Protocol):
    """One client in one round, on a worker. Its tensors are on the worker's device."""

    @property
    def id(self) -> str: ...

    @property
    def steps(self) -> int:
        """How many batches the round has."""

    @property
    def optimizer_steps(self) -> int:
        """Fewer than `steps` with train.accumulate."""

    @property
    def optimizer(self) -> Mapping[str, Any]:
        """The job's train.optimizer, without the learning rates."""

    @property
    def start(self) -> Tensors:
        """The global weights that the round began with. Not to be changed."""

    @property
    def weights(self) -> Tensors:
        """The weights as they are now."""

    @property
    def change(self) -> Tensors:
        """weights - start"""

    @property
    def state(self) -> Tensors:
        """Empty at first. What is left in it is there in the client's next counted round."""

    @property
    def shared(self) -> Tensors:
        """What the server half left in its own `shared`. Not to be changed."""

    def train(self, anchors: Tensors | None = None) -> None:
        """Take the round's steps. With anchors, each gradient gains `gradient_term` first."""

    def sum_gradients(self, *, train: bool = False, anchors: Tensors | None = None) -> Tensors:
        """The sum of the batches' gradients, all taken at `start` unless `train` is set."""


class Updates(Protocol):
    """The same flat slice of the same tensor, from each of a round's clients."""

    def mean(self) -> Tensor:
        """Weighted by examples."""

    def stack(self) -> Tensor:
        """One row for each client that had examples."""


class Server(Protocol):
    """One round, on the coordinator. Its tensors are on the CPU."""

    @property
    def round(self) -> int:
        """Counted from 1."""

    @property
    def weights(self) -> Tensors:
        """The global weights that the round began with."""

    @property
    def state(self) -> Tensors:
        """Empty at first. What is left in it is committed with the round."""

    @property
    def shared(self) -> Tensors:
        """Like `state`, and sent to the next round's clients."""

    @property
    def participation(self) -> float:
        """The counted clients' share, from 0 to 1, of the weight of all clients."""

    def moved_by(self, change: Tensors, *, send_change: bool = False) -> Tensors:
        """weights + change. With `send_change`, a worker that has `weights` gets just `change`."""

    def descend(self, gradients: Tensors) -> Tensors:
        """The weights after one step of the job's optimizer, whose state is kept."""


class Strategy(Settings):
    """Fields are the parameters that a job may set beside the strategy's name."""

    # What `local_update` returns. Compression works on the change where that is "weights".
    uploads: ClassVar[Literal["weights", "change", "gradients"]] = "change"
    # For each of these, `local_update` returns a further tensor "<extra>/<name>" per parameter.
    extras: ClassVar[tuple[str, ...]] = ()
    # For each of these, `local_update` returns one number as "scalar/<name>". None is compressed.
    scalars: ClassVar[tuple[str, ...]] = ()
    # The upload is sparse or coarse, and worth packing.
    compresses: ClassVar[bool] = False

    @abstractmethod
    def local_update(self, client: Client) -> Tensors:
        """Do the client's work, and return what it uploads."""

    def gradient_term(self, weight: Tensor, anchor: Tensor) -> Tensor:
        """Part of the captured step, so it may use only its arguments and the strategy's fields."""
        raise NotImplementedError(f"{type(self).__name__} gives anchors but no gradient_term")

    def combine(self, updates: Updates) -> Tensor:
        """Merge the clients' values, element by element. Floating-point buffers pass here too."""
        return updates.mean()

    @abstractmethod
    def server_update(self, server: Server, combined: Tensors) -> Tensors:
        """Return the new global weights."""

    # The rest is not part of the public interface.

    @property
    def needs_the_loop(self) -> bool:
        """Whether it has a part in each step, which a client with a loop of its own cannot give."""
        return self.uploads == "gradients" or type(self).gradient_term is not Strategy.gradient_term

    def further_specs(self, parameters: Mapping[str, Spec]) -> dict[str, Spec]:
        """Of what it uploads besides a tensor for each parameter."""
        extras = {f"{extra}/{k}": spec for extra in self.extras for k, spec in parameters.items()}
        return extras | {f"{SCALAR}/{name}": Spec(torch.float64, ()) for name in self.scalars}

    def objection(self, job: Job) -> str | None:
        """Why this strategy makes no sense for the job, if it does not."""
        return None

    def results_per_round(self, job: Job) -> int | None:
        """For asynchronous rounds, how many results close one."""
        return None

    def discount(self, staleness: int) -> float:
        """What an update is worth when the model has moved on by this many rounds."""
        return 1.0
