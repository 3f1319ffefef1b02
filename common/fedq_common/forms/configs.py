"""A transformers config that another version wrote, in the words of the one that is installed."""

from collections.abc import Collection
from typing import Any

from fedq_common.code import Unavailable
from fedq_common.forms.builders import reaches_outside

# Version 5 gathered these in `rope_parameters`. It still reads them.
_OLD_ROPE = """
    partial_rotary_factor rope_local_base_freq rope_scaling rope_theta rotary_emb_base rotary_pct
"""
_OLD_ROPE_KEYS = frozenset(_OLD_ROPE.split())
# Keys that only some versions declare. No model's forward pass reads these,
_NOTES = "finetuning_task prefix sep_token_id task_specific_params tf_legacy_loss tokenizer_class"
# and with these values the others ask for what every version does.
_NEUTRAL: dict[str, Any] = {
    "add_cross_attention": False,
    "is_decoder": False,
    "position_embedding_type": "absolute",
    "pruned_heads": {},
    "scale_decoder_outputs": True,
    "tie_encoder_decoder": False,
    "tie_word_embeddings": True,
    "torchscript": False,
    "use_bfloat16": False,
}


def known_settings(config_class: Any, config: dict[str, Any]) -> dict[str, Any]:
    """A config sets any key as an attribute, so it gets only those that its class declares."""
    declared = {*config_class().to_dict(), "decoder_start_token_id"}  # T5 reads it undeclared.
    return {k: value for k, value in config.items() if k in declared and not reaches_outside(k)}


def settings_from(config_class: Any, config: dict[str, Any], defaults: Collection[str]) -> Any:
    """`defaults` are the keys that the sender left alone, so that their loss changes nothing."""
    import transformers

    old_rope = older_rope(config)
    given = known_settings(config_class, config | old_rope)
    respelled = {"rope_parameters", *old_rope} if "rope_theta" in given else set()
    if "rope_parameters" in config_class().to_dict():
        respelled = config.keys() & _OLD_ROPE_KEYS
        if "rope_parameters" not in config:
            given |= {key: config[key] for key in respelled}
    settings = config_class.from_dict(dict(given))
    generation: Any = transformers.GenerationConfig
    harmless = {*respelled, *defaults, *_NOTES.split(), *generation().to_dict()}
    for key in sorted(config.keys() - given.keys() - harmless):
        if config[key] not in (None, _NEUTRAL.get(key), getattr(settings, key, None)):
            raise Unavailable(
                f"transformers {transformers.__version__} would ignore the config's {key!r:.100}"
            )
    return settings


def older_rope(config: dict[str, Any]) -> dict[str, Any]:
    """The config's `rope_parameters` as version 4 spells them."""
    if not (rope := config.get("rope_parameters")):
        return {}
    keys = {}
    if config["model_type"] == "gemma3_text":
        local, rope = rope["sliding_attention"], rope["full_attention"]
        if local["rope_type"] != "default":
            return {}
        keys["rope_local_base_freq"] = local["rope_theta"]
    if "rope_theta" not in rope:
        return {}
    keys |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in keys}
    if config["model_type"] == "gpt_neox":
        keys |= {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope["partial_rotary_factor"]}
    return keys | {"rope_scaling": None if rope.get("rope_type") == "default" else scaling}
