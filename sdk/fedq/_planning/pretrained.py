"""A job's model.pretrained, with its LoRA adapters and its tokenizer."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from fedq._planning.data import DataSummary
from fedq_common.data.columns import TARGET, TOKENS
from fedq_common.data.labels import gist
from fedq_common.data.tokenizers import Tokenizer, transformers
from fedq_common.errors import InvalidInput, one_line
from fedq_common.forms.builders import LORA_KEYS
from fedq_common.models import seed_globals
from fedq_protos.job import Job
from fedq_protos.settings import unknown

# By task, transformers' class and peft's name for it.
_TASKS = {
    "causal_lm": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "seq2seq": ("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"),
    "classification": ("AutoModelForSequenceClassification", "SEQ_CLS"),
    "token_classification": ("AutoModelForTokenClassification", "TOKEN_CLS"),
}


def pretrained_model(job: Job, tokenizer: Tokenizer | None, classes: int | None) -> nn.Module:
    """`classes` is their number, if known. model.args go to from_pretrained."""
    name, (class_name, task_type) = job.model.pretrained, _TASKS[job.model.task or "causal_lm"]
    library, failure = transformers(), f"model.pretrained: cannot load {name} as a {class_name}"
    with _blaming(failure):
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    reads_ahead = type(config) in library.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    if task_type == "CAUSAL_LM" and (reads_ahead or config.is_encoder_decoder):
        raise InvalidInput(
            f"{name} is not a causal language model; say what it is for as model.task"
        )
    settings: dict[str, Any] = {"dtype": torch.float32}  # Half precision would lose small updates.
    settings |= {"num_labels": classes} if classes else {}
    seed_globals(job.seed)
    with _blaming(failure):
        model, found = getattr(library, class_name).from_pretrained(
            name, **settings | job.model.args, trust_remote_code=False, output_loading_info=True
        )
    if tokenizer and getattr(model.config, "pad_token_id", None) is None and task_type == "SEQ_CLS":
        # By this it finds each row's last token.
        loaded = tokenizer.loaded
        model.config.pad_token_id = loaded.pad_token_id if loaded.pad_token else loaded.eos_token_id
    if job.model.lora is not None:
        model = _with_lora(model, job, task_type, found["missing_keys"])
    built: nn.Module = model
    return built


def _with_lora(model: Any, job: Job, task_type: str, random: Collection[str]) -> Any:
    """`random` names the weights that the base lacks, which the adapter must therefore hold."""
    if not find_spec("peft"):
        raise InvalidInput("model.lora needs peft: pip install 'fedq[models]'")
    import peft

    settings: dict[str, Any] = {"task_type": task_type, **(job.model.lora or {})}
    new = {name.rpartition(".")[0] for name in random}
    if new := {
        name for name in new if not name.endswith(("classifier", "score"))
    }:  # peft adds those.
        settings["modules_to_save"] = sorted({*new, *settings.get("modules_to_save", [])})
    for key in sorted(settings.keys() - LORA_KEYS):
        raise InvalidInput(f"model.lora: {unknown('key', key, LORA_KEYS)}")
    with _blaming("model.lora"):
        adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    targets = settings.get("target_modules")
    for target in targets if isinstance(targets, list) else ():  # peft is content if any one fits.
        if not any(f".{name}".endswith(f".{target}") for name in adapted.targeted_module_names):
            layers = {name.rpartition(".")[2] for name, _ in model.named_modules()}
            raise InvalidInput(f"model.lora.target_modules: {unknown('layer', target, layers)}")
    return adapted


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, the files and their classes fail in many ways.
        raise InvalidInput(f"{what}: {one_line(error)}") from error


def classes_of(job: Job, data: DataSummary | None) -> int | None:
    if job.model.task != "classification" or "num_labels" in job.model.args:
        return None
    if not data or data.layout.classes:
        return len((data.layout.classes if data else job.data.classes) or []) or None
    if not data.is_text or job.privacy:  # The highest label could reveal a record.
        return None
    return max(2, *(int(table.columns[TARGET].max()) + 1 for table in data.tables))


def base_model_of(model: nn.Module) -> str | None:
    """The name or folder that a transformers model was loaded from."""
    return getattr(getattr(model, "config", None), "_name_or_path", None) or None


def tokenizer_of(job: Job, model: nn.Module | None, *, is_needed: bool) -> Tokenizer | None:
    """Where the data needs none, a pretrained model's own is still kept for its export."""
    name = job.data.tokenizer or job.model.pretrained or (base_model_of(model) if model else None)
    if is_needed:
        if not name:
            raise InvalidInput(
                "the data is text, so it needs data.tokenizer: a hub name or a folder"
            )
        return Tokenizer.named(name)
    if job.data.tokenizer:
        raise InvalidInput("data.tokenizer is for rows of text, which `text` names")
    with suppress(InvalidInput):
        return Tokenizer.named(job.model.pretrained) if job.model.pretrained else None
    return None


def check_text(job: Job, model: Any, tokenizer: Tokenizer, data: DataSummary) -> None:
    """The model is tried on short rows of made-up tokens, which show none of this."""
    config = getattr(model, "config", None)
    has_two_parts = bool(getattr(config, "is_encoder_decoder", False))
    if config and data.task != "classification" and has_two_parts != (data.task == "seq2seq"):
        raise InvalidInput('data.task is "seq2seq" just if the model has an encoder and a decoder')
    tokens, known = len(tokenizer.loaded), getattr(config, "vocab_size", None)
    if isinstance(known, int) and tokens > known:
        raise InvalidInput(
            f"the tokenizer has {tokens:,} tokens, but the model knows only {known:,}"
        )
    longest = max((table.columns[TOKENS].shape[1] for table in data.tables), default=0)
    if isinstance(most := getattr(config, "max_position_embeddings", None), int) and longest > most:
        raise InvalidInput(
            f"some rows have more tokens than the model's {most}; lower text.max_length"
        )


def name_classes(model: Any, classes: list[str] | None) -> None:
    """For its export. A head that was trained on these classes must keep their order."""
    names = getattr(getattr(model, "config", None), "id2label", None)
    if not (classes and isinstance(names, dict) and len(names) == len(classes)):
        return
    own = [names[place] for place in sorted(names)]
    if own != classes and sorted(map(gist, own)) == sorted(map(gist, classes)):
        spelled = {gist(name): name for name in classes}
        if (ordered := [spelled[gist(name)] for name in own]) != classes:
            raise InvalidInput(
                f"the model orders its classes otherwise; set data.classes = {json.dumps(ordered)}"
            )
    model.config.id2label = dict(enumerate(classes))
    model.config.label2id = {name: place for place, name in enumerate(classes)}
