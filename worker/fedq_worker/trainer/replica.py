"""The user's model on a device, reused from one client to the next with nothing carried over."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedq_common.code import Unavailable
from fedq_common.columns import TARGET, call_for
from fedq_common.models import parts_of, seed_globals
from fedq_common.objectives import Objective
from fedq_common.tensors import Spec, Tensors, mismatches
from fedq_protos.tasks import CallStyle
from fedq_worker.trainer.devices import seed_device


class Replica:
    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        device: torch.device,
        call: CallStyle = "positional",
    ) -> None:
        self.call = call
        self.model = model.to(device)
        self.objective = objective
        self.device = device
        self._parts = parts_of(self.model)
        self.parameters = self._parts.parameters
        saved = self.model.state_dict().keys()
        self._unsaved_buffers = {
            name: buffer.clone() for name, buffer in model.named_buffers() if name not in saved
        }
        self._first_attributes = self.attributes()

    @property
    def nbytes(self) -> int:
        """With room for gradients and two optimizer moments."""
        fixed = [*self._parts.frozen.values(), *self._parts.buffers.values()]
        return sum(t.nbytes for t in fixed) + 4 * sum(t.nbytes for t in self.parameters.values())

    def buffers(self) -> Tensors:
        # Looked up afresh, since a forward pass may assign a new tensor to a buffer.
        live = self.model.state_dict() if self._parts.buffers else {}
        return {name: live[name] for name in self._parts.buffers}

    def attributes(self) -> list[dict[str, Any]]:
        """Each module's plain numbers, such as a count of calls."""
        return [
            {key: value for key, value in vars(module).items() if type(value) in (int, float, bool)}
            for module in self.model.modules()
        ]

    def set_attributes(self, attributes: list[dict[str, Any]]) -> None:
        for module, values in zip(self.model.modules(), attributes, strict=True):
            vars(module).update(values)

    def load_frozen(self, tensors: Tensors) -> None:
        _copy_exactly(tensors, into=self._parts.frozen)

    def load(self, weights: Tensors) -> None:
        """Make this the model as the factory built it, but for these parameters and buffers."""
        _copy_exactly(weights, into=self.parameters | self.buffers())
        self.set_attributes(self._first_attributes)
        for name, first in self._unsaved_buffers.items():
            if (buffer := self.model.get_buffer(name)).shape == first.shape:
                buffer.copy_(first)

    def seed(self, seed: int) -> None:
        seed_globals(seed)
        seed_device(self.device, seed)

    def output(self, batch: Tensors) -> Any:
        args, kwargs = call_for(batch, self.call)
        return self.model(*args, **kwargs)

    def loss(self, batch: Tensors) -> Tensor:
        with self._tolerating_one_example() if len(batch[TARGET]) == 1 else ExitStack():
            return self.objective.loss(self.output(batch), batch)

    @contextmanager
    def _tolerating_one_example(self) -> Iterator[None]:
        """BatchNorm raises on one value per channel, as a short last batch can give it. Such a
        layer normalises that batch with its running statistics instead.
        """

        def choose_mode(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            layer.train(inputs[0].numel() > inputs[0].shape[1])

        with ExitStack() as undo:
            for layer in self.model.modules():
                if isinstance(layer, _BatchNorm) and layer.training:
                    undo.enter_context(layer.register_forward_pre_hook(choose_mode))
                    undo.callback(layer.train)
            yield


@torch.no_grad()
def _copy_exactly(source: Tensors, into: Tensors) -> None:
    sent, built = ({name: Spec.of(t) for name, t in each.items()} for each in (source, into))
    for problem in mismatches(sent, built).values():
        raise Unavailable(f"the factory builds another model on this worker: {problem}")
    for name, tensor in into.items():
        tensor.copy_(source[name])
