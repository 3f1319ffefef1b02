"""The library builders that a site allows by default, and the arguments that it does not."""

from collections.abc import Iterator, Mapping
from typing import Any

_TORCHVISION = """
    alexnet convnext_base convnext_large convnext_small convnext_tiny densenet121 densenet161
    densenet169 densenet201 efficientnet_b0 efficientnet_b1 efficientnet_b2 efficientnet_b3
    efficientnet_b4 efficientnet_b5 efficientnet_b6 efficientnet_b7 efficientnet_v2_l
    efficientnet_v2_m efficientnet_v2_s googlenet inception_v3 maxvit_t mnasnet0_5 mnasnet0_75
    mnasnet1_0 mnasnet1_3 mobilenet_v2 mobilenet_v3_large mobilenet_v3_small regnet_x_16gf
    regnet_x_1_6gf regnet_x_32gf regnet_x_3_2gf regnet_x_400mf regnet_x_800mf regnet_x_8gf
    regnet_y_128gf regnet_y_16gf regnet_y_1_6gf regnet_y_32gf regnet_y_3_2gf regnet_y_400mf
    regnet_y_800mf regnet_y_8gf resnet101 resnet152 resnet18 resnet34 resnet50 resnext101_32x8d
    resnext101_64x4d resnext50_32x4d shufflenet_v2_x0_5 shufflenet_v2_x1_0 shufflenet_v2_x1_5
    shufflenet_v2_x2_0 squeezenet1_0 squeezenet1_1 swin_b swin_s swin_t swin_v2_b swin_v2_s
    swin_v2_t vgg11 vgg11_bn vgg13 vgg13_bn vgg16 vgg16_bn vgg19 vgg19_bn vit_b_16 vit_b_32 vit_h_14
    vit_l_16 vit_l_32 wide_resnet101_2 wide_resnet50_2
"""
TORCHVISION = frozenset(f"torchvision.models:{name}" for name in _TORCHVISION.split())
DOWNLOAD_ARGUMENTS = ("weights", "pretrained")

TRANSFORMERS = "fedq_common.forms.hugging_face:build"

# Not all of transformers: some models fetch a backbone or a kernel from the hub, even on import.
_FAMILIES = """
    albert bart bert bloom convnext deberta-v2 distilbert electra gemma gemma2 gemma3_text gpt2
    gpt_neox llama mistral mobilebert mpnet olmo olmo2 opt phi phi3 qwen2 qwen3 resnet
    roberta smollm3 swin t5 vit xlm-roberta
"""
FAMILIES = frozenset(_FAMILIES.split())
ATTENTIONS = ("eager", "sdpa")

# The settings that shape the layers. Others name files, or modules to import.
_LORA_KEYS = """
    alpha_pattern bias exclude_modules fan_in_fan_out layers_pattern layers_to_transform lora_alpha
    lora_bias lora_dropout modules_to_save r rank_pattern target_modules task_type use_dora
    use_rslora
"""
LORA_KEYS = frozenset(_LORA_KEYS.split())

_OUTWARD_WORDS = ("auto_map", "implementation", "path", "quantization", "remote", "use_kernel")
_PLAIN_KEYS = ("drop_path_rate",)


def reaches_outside(key: str) -> bool:
    """Whether this key of a transformers config can name a path, remote code or a kernel."""
    is_outward = key.startswith("_") or any(word in key for word in _OUTWARD_WORDS)
    return is_outward and key not in _PLAIN_KEYS


def torchvision_objection(args: Mapping[str, Any]) -> str | None:
    for name in DOWNLOAD_ARGUMENTS:
        if args.get(name) not in (None, False):
            return f"the argument {name!r}, which downloads a file"
    return None


def transformers_objection(args: Mapping[str, Any]) -> str | None:
    config, lora = args.get("config"), args.get("lora") or {}
    if not isinstance(config, dict) or not isinstance(lora, dict):
        return "a config that is not a table"
    if (family := str(config.get("model_type"))) not in FAMILIES:
        return f"the model type {family!r:.100}"
    if (attention := args.get("attention")) not in ATTENTIONS:
        return f"the attention {attention!r:.100}"
    for key in filter(reaches_outside, _keys(config)):
        return f"the config key {key!r:.100}"
    for key in sorted(lora.keys() - LORA_KEYS):
        return f"the LoRA setting {key!r:.100}"
    return None


def _keys(config: dict[str, Any]) -> Iterator[str]:
    """At any depth, but for those of `label2id`, which are the user's own words."""
    for key, value in config.items():
        yield key
        for inner in value if isinstance(value, list) else [value]:
            if isinstance(inner, dict) and key != "label2id":
                yield from _keys(inner)
