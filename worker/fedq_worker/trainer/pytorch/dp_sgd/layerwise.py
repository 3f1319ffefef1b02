"""Each record's gradient from one pass over the batch, for a plain sequence of known layers.

It is sound only because no such layer lets one row of a batch reach another. A Linear layer's
gradient is an outer product, whose norm needs no more than the norms of its factors.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import grad, vmap

from fedq_common.data.columns import INPUT, input_columns
from fedq_common.tensors import Tensors
from fedq_worker.trainer.pytorch.replica import Replica

_POOLS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d)
_ELEMENTWISE = (
    *(nn.Identity, nn.Dropout, nn.Tanh, nn.Sigmoid),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU),
)


class Outer(NamedTuple):
    """Record r's gradient is the outer product of left[r] and right[r]."""

    left: Tensor
    right: Tensor


Gradients = dict[str, Tensor | Outer]


class Layerwise:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._layers = list(_unnested(replica.model))
        self._names = {id(parameter): name for name, parameter in replica.parameters.items()}
        used = [id(parameter) for layer in self._layers for parameter in layer.parameters()]
        self._is_plain = all(map(_is_known, self._layers)) and len(used) == len(set(used))
        self._is_plain &= replica.objective.is_plain

    def suits(self, batch: Tensors) -> bool:
        """A layer that is given too few axes takes the batch's for one of its own."""
        if not self._is_plain or input_columns(batch) != [INPUT]:
            return False
        axes = batch[INPUT].ndim
        for layer in self._layers:
            if isinstance(layer, nn.Flatten) and axes >= 2:
                axes = 2
            elif axes != (4 if isinstance(layer, (nn.Conv2d, *_POOLS)) else 2) and not isinstance(
                layer, _ELEMENTWISE
            ):
                return False
        return self._replica.call == "positional"

    @torch.enable_grad()
    def gradients(self, batch: Tensors) -> Gradients:
        value, trained, inputs, outputs = batch[INPUT].clone(), [], [], []
        for layer in self._layers:
            given = value.clone() if getattr(layer, "inplace", False) else value
            if isinstance(layer, _POOLS):  # Several times faster on a CPU.
                given = given.contiguous(memory_format=torch.channels_last)
            value = layer(given)
            if any(parameter.requires_grad for parameter in layer.parameters()):
                trained.append(layer)
                inputs.append(given.detach())
                outputs.append(value)
        slopes = torch.autograd.grad(value, outputs, self._slopes(value.detach(), batch))
        found: Gradients = {}
        for layer, given, slope in zip(trained, inputs, slopes, strict=True):
            is_convolution = isinstance(layer, nn.Conv2d)
            if name := self._names.get(id(layer.bias)):
                found[name] = slope.sum((2, 3)) if is_convolution else slope
            if name := self._names.get(id(layer.weight)):
                found[name] = (
                    _kernel_gradients(layer, given, slope)
                    if isinstance(layer, nn.Conv2d)
                    else Outer(slope, given)
                )
        return found

    def _slopes(self, output: Tensor, batch: Tensors) -> Tensor:
        """Of each record's own loss, by its output."""

        def loss(its_output: Tensor, record: Tensors) -> Tensor:
            return self._replica.objective.loss(its_output, record).reshape(())

        records = {name: column.unsqueeze(1) for name, column in batch.items() if name != INPUT}
        slopes: Tensor = vmap(grad(loss), randomness="different")(output.unsqueeze(1), records)
        return slopes.squeeze(1)


def _unnested(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential and _is_unaltered(module):
        for child in module:
            yield from _unnested(child)
    else:
        yield module


def _is_unaltered(module: nn.Module) -> bool:
    hooks = (value for key, value in vars(module).items() if key.endswith("_hooks"))
    own = {name for name, _ in module.named_parameters(recurse=False)}
    expected = {"weight", "bias"} if isinstance(module, nn.Linear | nn.Conv2d) else set()
    return not any(hooks) and "forward" not in vars(module) and own <= expected


def _is_known(layer: nn.Module) -> bool:
    if not _is_unaltered(layer):
        return False
    if type(layer) is nn.Conv2d:
        is_padded_plainly = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        return is_padded_plainly and layer.groups == 1 and layer.dilation == (1, 1)
    if type(layer) is nn.Flatten:
        return (layer.start_dim, layer.end_dim) == (1, -1)
    return type(layer) in (nn.Linear, *_POOLS, *_ELEMENTWISE)


def _kernel_gradients(layer: nn.Conv2d, given: Tensor, slope: Tensor) -> Tensor:
    above, beside = map(int, layer.padding)
    windows = nn.functional.pad(given, (beside, beside, above, above)).permute(0, 2, 3, 1)
    for axis in (1, 2):
        windows = windows.unfold(axis, layer.kernel_size[axis - 1], layer.stride[axis - 1])
    # As (record, place, height, width, channel), the order in which pooled inputs lie in memory.
    patches = windows.permute(0, 1, 2, 4, 5, 3).flatten(3).flatten(1, 2)
    products = torch.bmm(slope.flatten(2), patches)
    return products.view(*products.shape[:2], *layer.kernel_size, -1).permute(0, 1, 4, 2, 3)
