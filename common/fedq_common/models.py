"""Building a model from its factory, and sorting its tensors by how they travel."""

import random
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedq_common import code
from fedq_common.errors import InvalidInput
from fedq_common.shared_memory import copy_together, sharing_groups
from fedq_common.snapshots import Snapshot
from fedq_common.tensors import DTYPES, Tensors
from fedq_protos.names import Code


class Parts(NamedTuple):
    """A model's live tensors. A tied one appears once; `aliases` holds its other names."""

    parameters: Tensors
    buffers: Tensors
    frozen: Tensors
    aliases: dict[str, str]

    def with_changing(self, names: Collection[str]) -> "Parts":
        """These frozen tensors are written to in training, so they travel as buffers do."""
        frozen = {name: each for name, each in self.frozen.items() if name not in names}
        changing = {name: each for name, each in self.frozen.items() if name in names}
        return self._replace(buffers=self.buffers | changing, frozen=frozen)

    def with_fixed(self, names: Collection[str]) -> "Parts":
        """These buffers never change, so they travel as frozen parameters do."""
        fixed = {name: each for name, each in self.buffers.items() if name in names}
        buffers = {name: each for name, each in self.buffers.items() if name not in names}
        return self._replace(buffers=buffers, frozen=self.frozen | fixed)


def seed_globals(seed: int) -> None:
    """Seed the generators that a user's code may draw from without naming one."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def keeping_globals() -> Iterator[None]:
    """Put back the generators that `seed_globals` seeds."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


def build_model(factory: Code, args: Mapping[str, Any], seed: int) -> nn.Module:
    build = code.load(factory)
    seed_globals(seed)  # As torch.manual_seed(seed) does, so a user can build the same one.
    model = build(**args)
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"{factory.name} returned {type(model).__name__}, not a torch.nn.Module")
    return model


def converted(model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """`model.to(...)`, but tensors that are tied, by name or by their memory, stay tied."""
    names: dict[Tensor, list[str]] = {}
    for name, buffer in model.named_buffers(remove_duplicate=False):
        names.setdefault(buffer, []).append(name)
    before = _named_tensors(model)
    first_names = {tensor: name for name, tensor in reversed(before.items())}
    groups = [
        {first_names[each]: each.detach() for each in group}
        for group in sharing_groups(before.values())
    ]
    model.to(*args, **kwargs)
    after = _named_tensors(model)
    for group in groups:
        old = list(group.values())
        device = after[next(iter(group))].device
        new = old if device == old[0].device else copy_together(old, device)
        for name, memory in zip(group, new, strict=True):
            after[name].data = memory
    holders = dict(model.named_modules(remove_duplicate=False))
    buffers = dict(model.named_buffers(remove_duplicate=False))
    for first, *others in names.values():
        for path, _, key in (name.rpartition(".") for name in others):
            holders[path]._buffers[key] = buffers[first]
    return model


def _named_tensors(model: nn.Module) -> Tensors:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def has_lazy_layers(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, _named_tensors(model).values()))


def shapes_of(model: nn.Module) -> dict[str, torch.Size | None]:
    """Of its state dict. None for a tensor of a lazy layer that has not run yet."""
    return {
        name: None if nn.parameter.is_lazy(value) else value.shape
        for name, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor)
    }


def grown(model: nn.Module, shapes: Mapping[str, torch.Size | None]) -> Tensors:
    """The tensors of its state dict that are new, or of another shape than in `shapes`."""
    state = model.state_dict(keep_vars=True)
    return {k: state[k] for k, shape in shapes_of(model).items() if shapes.get(k, 0) != shape}


def materialise(model: nn.Module, run_once: Callable[[], object]) -> None:
    """Keep the layers and tensors that a first call makes, and undo all else that it does."""
    shapes, modules = shapes_of(model), dict(model.named_modules(remove_duplicate=False))
    snapshot = Snapshot({"": model}, values_on="cpu")
    modes = {module: module.training for module in modules.values()}
    model.eval()
    with torch.no_grad():
        run_once()
    made = grown(model, shapes)
    kept: list[object] = list(made.values())
    for path in made:
        while path and path not in modules:
            path = path.rpartition(".")[0]
        own = vars(modules[path])
        kept += [own, *(each for each in own.values() if isinstance(each, dict))]
    snapshot.restore(but=kept)
    for module, training in modes.items():
        module.training = training


def parts_of(model: nn.Module) -> Parts:
    parts = Parts({}, {}, {}, {})
    first_names: dict[int, str] = {}
    # By name, since TorchScript's parameters are not of the class Parameter.
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor) or value.dtype not in DTYPES.values() or value.is_sparse:
            raise InvalidInput(f"the model's entry {name!r} is not an ordinary dense tensor")
        if (first := first_names.setdefault(id(value), name)) != name:
            parts.aliases[name] = first
        elif name not in parameters and not isinstance(value, nn.Parameter):
            parts.buffers[name] = value
        else:
            (parts.parameters if value.requires_grad else parts.frozen)[name] = value
    return parts


@contextmanager
def tolerating_one_value(model: nn.Module) -> Iterator[None]:
    """BatchNorm raises on one value per channel, as a short last batch can give it. Such a
    layer normalises that batch with its running statistics instead.
    """

    def choose_mode(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.train(inputs[0].numel() > inputs[0].shape[1])

    with ExitStack() as undo:
        for layer in model.modules():
            if isinstance(layer, _BatchNorm) and layer.training:
                undo.enter_context(layer.register_forward_pre_hook(choose_mode))
                undo.callback(layer.train)
        yield
