"""Which of a model's tensors stay with each client."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedq_common.errors import InvalidInput
from fedq_common.layer_names import is_named_by
from fedq_common.models import Parts
from fedq_protos.job import PersonalSettings
from fedq_protos.settings import unknown


def personal_names(settings: PersonalSettings, model: nn.Module, parts: Parts) -> set[str]:
    """A tensor is personal if it, or a module that holds it, is named under any of its names."""
    changing = parts.parameters | parts.buffers
    names = {name: name for name in changing}
    names |= {alias: first for alias, first in parts.aliases.items() if first in changing}
    modules = dict(model.named_modules(remove_duplicate=False))
    chosen = set()
    for pattern in settings.layers:
        matched = {n for n in names if is_named_by(n, pattern)}
        if not matched:
            holders = {name.rpartition(".")[0] or name for name in names}
            raise InvalidInput(f"personal.layers: {unknown('trainable layer', pattern, holders)}")
        chosen |= matched
    if settings.batch_norm:
        norms = {n for n in names if isinstance(modules.get(n.rpartition(".")[0]), _BatchNorm)}
        if not norms:
            raise InvalidInput("personal.batch_norm: the model has no BatchNorm layer")
        chosen |= norms
    personal = {names[name] for name in chosen}
    if personal >= parts.parameters.keys():
        raise InvalidInput(
            "personal: every parameter would stay with its client, leaving none to share"
        )
    return personal
