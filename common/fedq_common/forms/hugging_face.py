"""A transformers model, with or without peft's LoRA, built from its config and nothing else."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from fedq_common.code import Unavailable
from fedq_common.errors import InvalidInput
from fedq_common.forms.builders import transformers_objection
from fedq_common.forms.configs import settings_from
from fedq_common.tensors import dtype_named


@contextmanager
def _offline() -> Iterator[None]:
    """In case another version of a listed family asks the hub for something."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


@_offline()
def build(
    *,
    architecture: str,
    config: dict[str, Any],
    attention: str,
    dtype: str,
    trainable: list[str] | None = None,
    lora: dict[str, Any] | None = None,
    defaults: Collection[str] = (),
) -> nn.Module:
    """`trainable` names the parameters that are not frozen; by default the libraries decide.

    `defaults` is never among a recipe's arguments, since the first release's workers lack it.
    """
    if objection := transformers_objection(dict(config=config, attention=attention, lora=lora)):  # noqa: C408
        raise InvalidInput(f"a transformers recipe may not have {objection}")
    kind = model_class(architecture, config["model_type"])
    settings = settings_from(kind.config_class, config, defaults)
    model: Any = kind._from_config(
        settings, attn_implementation=attention, dtype=dtype_named(dtype)
    )
    if lora is not None:
        model = _with_lora(model, lora)
    if trainable is not None:
        names = set(trainable)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in names)
    built: nn.Module = model
    return built


def _with_lora(model: Any, lora: dict[str, Any]) -> Any:
    import peft

    known = {key: value for key, value in lora.items() if key in vars(peft.LoraConfig())}
    for key in sorted(key for key in lora.keys() - known.keys() if lora[key]):
        raise Unavailable(f"peft {peft.__version__} lacks the LoRA setting {key!r}")
    return peft.get_peft_model(model, peft.LoraConfig(**known))


def model_class(architecture: str, family: str) -> Any:
    import transformers

    # A family's own package, so that a name cannot make transformers import anything else.
    package = transformers.CONFIG_MAPPING[family].__module__.split(".")[2]
    found = getattr(getattr(transformers.models, package), architecture, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise InvalidInput(f"transformers has no {family} model called {architecture!r:.100}")
    return found
