"""Folders such as the hub's, of language models that are tiny and untrained."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CHAT = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_SIZES = {"vocab_size": 260, "pad_token_id": 1, "eos_token_id": 2}
_MODELS = {
    "llama": (
        "LlamaForCausalLM",
        {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        },
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        | {"dropout_rate": 0.0, "decoder_start_token_id": 1},
    ),
    "distilbert": (
        "DistilBertModel",
        {
            "dim": 16,
            "hidden_dim": 16,
            "n_layers": 6,
            "n_heads": 2,
            "dropout": 0.0,
            "attention_dropout": 0.0,
        },
    ),
}


def saved(family, folder):
    """Each byte is a token. T5's texts end in a special one, and the others' begin with one."""
    special = ["<s>", "<pad>", "</s>"]
    words = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(
        "$A </s>" if family == "t5" else "<s> $A", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    names = dict(zip(("bos_token", "pad_token", "eos_token"), special, strict=True))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=CHAT, **names
    ).save_pretrained(folder)
    name, settings = _MODELS[family]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    kind(kind.config_class(**_SIZES, **settings)).save_pretrained(folder)
    return folder
