"""The model that a rehearsal uses, with the memory of one copy of its weights."""

import math
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import structlog
import torch
from torch import Tensor, nn

from fedq_common.models import Parts, parts_of
from fedq_common.tensors import Tensors
from fedq_common.training.choice import Objectives
from fedq_common.training.own_steps import OwnLoop
from fedq_protos.model_spec import CallStyle
from fedq_worker.trainer.pytorch.devices import CPU
from fedq_worker.trainer.pytorch.replica import Replica

# An optimizer, a strategy and a merge keep a dozen copies of what they are given.
_FOLLOWED_BYTES = 2**21
# So that a few made-up rows cannot throw the weights far.
MAX_LR = 1e-3


class ModelCopy:
    """The whole model runs, but of a large one the replica trains only the smallest tensors."""

    def __init__(
        self,
        model: nn.Module,
        weights: Tensors,
        objectives: Objectives,
        call: CallStyle,
        client: str,
    ) -> None:
        """`weights` are the original's, and are only read."""
        self.model, self._weights, self.parts = model, weights, parts_of(model)
        self._client = client
        self._load_all()
        self.replica = Replica(model, objectives, CPU, call, parts=partial(_followed, self.parts))
        self.replica.log = structlog.wrap_logger(structlog.ReturnLogger())
        self.start = {name: each.detach().clone() for name, each in self.replica.tensors().items()}
        self.is_whole = self.parts.parameters.keys() <= self.start.keys()
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(_drop_gradient)
            for name, parameter in self.parts.parameters.items()
            # The user's own loop may look at any gradient.
            if name not in self.start and not isinstance(objectives.training, OwnLoop)
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def reset(self) -> None:
        """As before a client's first step."""
        self.replica.load(self.start)
        self._load_all()
        self.replica.enter_train_mode()
        self.context = self.replica.set_context(
            self.start, round=1, client=self._client, lr=MAX_LR, state={}
        )

    def loss(self, batch: Tensors, *, seed: int = 0) -> Tensor:
        self.replica.seed(seed)
        return self.replica.loss({name: each.clone() for name, each in batch.items()}).reshape(())

    def takes(self, batch: Tensors) -> bool:
        self.reset()
        with suppress(Exception):
            self.loss(batch)
            return True
        return False

    def backward(self, batch: Tensors, *, seed: int = 0) -> float:
        """A step without the optimizer. Returns the loss."""
        self.model.zero_grad()
        loss = self.loss(batch, seed=seed)
        loss.backward()
        return loss.item()

    def gradient_norm(self) -> float:
        found = (each.grad for each in self.parts.parameters.values() if each.grad is not None)
        return math.hypot(*(each.to_dense().norm().item() for each in found))

    @torch.no_grad()
    def _load_all(self) -> None:
        for name, tensor in self.model.state_dict().items():
            given = self._weights.get(name)
            if given is not None and given.shape == tensor.shape:
                tensor.copy_(given)
            else:  # A learner's module has been edited since it was sent.
                tensor.copy_(torch.rand(tensor.shape) / 10)


def agree(first: float, second: float, tolerance: float = 1e-5) -> bool:
    both_nan = math.isnan(first) and math.isnan(second)
    return both_nan or math.isclose(first, second, rel_tol=tolerance, abs_tol=1e-9)


def listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - 3} more" if len(ordered) > 3 else ""
    return ", ".join(ordered[:3]) + more


def _followed(parts: Parts, _: nn.Module) -> Parts:
    parameters = _smallest(parts.parameters) or {"": nn.Parameter(torch.zeros(1))}
    # Training may write to a frozen tensor, and workers then treat it as a buffer.
    return Parts(parameters, _smallest(parts.buffers | parts.frozen), {}, {})


def _smallest(tensors: Tensors) -> Tensors:
    room, chosen = _FOLLOWED_BYTES, set()
    for name in sorted(tensors, key=lambda name: tensors[name].nbytes):
        if (room := room - tensors[name].nbytes) >= 0:
            chosen.add(name)
    return {name: each for name, each in tensors.items() if name in chosen}


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None
