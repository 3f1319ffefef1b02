"""Choosing a model's layers and tensors by name, and freezing them."""

from collections.abc import Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from fedq_common.errors import InvalidInput
from fedq_protos.settings import unknown

# What peft puts before the names of the model that it wraps.
_PEFT_PREFIX = "base_model.model."


def is_named_by(name: str, pattern: str) -> bool:
    """A pattern names a tensor, or a module that holds it. `*` stands for any text."""
    names = name, name.removeprefix(_PEFT_PREFIX)
    return any(fnmatchcase(each, pattern) or fnmatchcase(each, f"{pattern}.*") for each in names)


def stay_in_eval_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    """A frozen module's `train`. Pickles name this function, so it must stay where it is."""
    return type(module).train(module, False)


def freeze(model: nn.Module, patterns: Sequence[str]) -> ExitStack:
    """No gradients, and eval mode for good, until the result is closed."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    modules = dict(list(model.named_modules(remove_duplicate=False))[1:])
    for pattern in patterns:
        if not any(is_named_by(name, pattern) for name in parameters | modules):
            raise InvalidInput(f"model.freeze: {unknown('layer', pattern, modules or parameters)}")
    undo = ExitStack()
    for parameter in (each for name, each in parameters.items() if _is_among(name, patterns)):
        undo.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
        parameter.requires_grad = False
    for module in (each for name, each in modules.items() if _is_among(name, patterns)):
        if "train" not in vars(module):
            undo.callback(setattr, module, "training", module.training)
            undo.callback(vars(module).pop, "train")
            vars(module)["train"], module.training = partial(stay_in_eval_mode, module), False
    return undo


def frozen_statistics(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """A mean over clients would round them, although none has changed them."""
    return [
        f"{name}.{key}"
        for name, module in model.named_modules()
        if isinstance(module, _NormBase) and _is_among(name, patterns)
        for key, _ in module.named_buffers(recurse=False)
    ]


def _is_among(name: str, patterns: Sequence[str]) -> bool:
    return any(is_named_by(name, pattern) for pattern in patterns)
