"""The recipes that might rebuild a model."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from torch import nn

from fedq_common.forms import builders
from fedq_common.forms.configs import known_settings, older_rope
from fedq_common.forms.likeness import likeness_of
from fedq_common.tensors import dtype_name
from fedq_protos.forms import Likeness, RecipeForm
from fedq_protos.names import Code


def library_recipes(
    model: nn.Module, factory: RecipeForm | None, freeze: Sequence[str] = ()
) -> list[RecipeForm]:
    """The job's own factory, then those that a site allows by default."""
    likeness, recipes = likeness_of(model), []
    for recipe in (factory, factory and _without_downloads(factory)):
        if recipe and recipe not in recipes:
            recipes.append(recipe.model_copy(update={"likeness": likeness}))
    if (recipe := _from_config(model, likeness)) and recipe not in recipes:
        recipes.append(recipe)
    return [each.model_copy(update={"freeze": [*freeze]}) for each in recipes]


def _without_downloads(factory: RecipeForm) -> RecipeForm | None:
    module, _, function = factory.factory.name.partition(":")
    name = f"torchvision.models:{function}"
    if module.split(".")[:2] != ["torchvision", "models"] or name not in builders.TORCHVISION:
        return None
    args = {k: v for k, v in factory.args.items() if k not in builders.DOWNLOAD_ARGUMENTS}
    return RecipeForm(factory=Code(name=name), args=args, freeze=factory.freeze)


def _from_config(model: nn.Module, likeness: Likeness | None) -> RecipeForm | None:
    base: Any = model
    lora = None
    if (peft := sys.modules.get("peft")) and isinstance(model, peft.PeftModel):
        if not isinstance(model.active_peft_config, peft.LoraConfig):
            return None
        settings = model.active_peft_config.to_dict()
        lora = {key: settings[key] for key in sorted(builders.LORA_KEYS & settings.keys())}
        base = model.get_base_model()
    is_transformers_own = type(base).__module__.startswith("transformers.models.")
    if not is_transformers_own or not hasattr(base, "config"):
        return None
    if base.config.model_type not in builders.FAMILIES:
        return None
    config = known_settings(type(base.config), base.config.to_dict())
    config.pop("transformers_version", None)
    if "use_cache" in config:
        config["use_cache"] = False
    usual = type(base.config)().to_dict()
    defaults = sorted(key for key, value in config.items() if key in usual and value == usual[key])
    # For the first release's workers, which drop the spelling that their transformers lacks.
    config |= older_rope(config)
    trainable = [name for name, each in model.named_parameters() if each.requires_grad]
    args = {
        "architecture": type(base).__name__,
        "config": config,
        "attention": "eager" if base.config._attn_implementation == "eager" else "sdpa",
        "dtype": dtype_name(base.dtype),
        "trainable": trainable,
        "lora": lora,
    }
    # peft keeps names in sets, and transformers numbers the keys of its labels.
    plain = json.loads(json.dumps(args, default=sorted))
    likeness = likeness and likeness.model_copy(update={"defaults": defaults})
    return RecipeForm(factory=Code(name=builders.TRANSFORMERS), args=plain, likeness=likeness)
