"""Models as users write them. Each factory takes no argument; `SPECIMENS` has data for each."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from fedq_common.data.columns import call_for

CLASSES = 3
WORDS = 20


class SmallVgg(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        )
        self.classifier = nn.Sequential(
            nn.Linear(64, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, CLASSES)
        )

    def forward(self, x):
        x = self.features(x)
        return self.classifier(x.view(x.size(0), -1))


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 6, padding_idx=0)
        self.lstm = nn.LSTM(6, 5, num_layers=2, batch_first=True, dropout=0.2, bidirectional=True)
        self.head = nn.Linear(10, CLASSES)

    def forward(self, tokens):
        states, _ = self.lstm(self.embedding(tokens))
        return self.head(states[:, -1])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 8)
        self.register_buffer("positions", torch.randn(16, 8), persistent=False)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.head = nn.Linear(8, CLASSES)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        return self.head(self.encoder(x, src_key_padding_mask=tokens == 0).mean(1))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 5), nn.Linear(2, 5)
        self.head = nn.Linear(11, CLASSES)
        self.scale = torch.tensor([0.5, 2.0])

    def forward(self, left, right):
        ones = torch.ones(left.shape[0], 1, device=left.device)
        right = self.right(right * self.scale.to(right.device))
        return self.head(torch.cat([self.left(left).tanh(), right, ones], 1))


class Dicts(nn.Module):
    def __init__(self):
        super().__init__()
        self.measures, self.ward = nn.Linear(4, 5), nn.Embedding(WORDS, 5)
        self.head = nn.Linear(5, CLASSES)

    def forward(self, batch):
        hidden = functional.gelu(self.measures(batch["measures"]) + self.ward(batch["ward"]))
        return {"logits": self.head(hidden), "parts": (hidden, None)}


class Tied(nn.Module):
    """Predicts a word, with a frozen layer between the two uses of one weight."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 6)
        self.mix = nn.Linear(6, 6).requires_grad_(False)
        self.head = nn.Linear(6, WORDS, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.mix(self.embedding(tokens).mean(1)).tanh())


def resnet18():
    import torchvision

    return torchvision.models.resnet18(num_classes=CLASSES)


def gpt2():
    import transformers

    sizes = {"vocab_size": WORDS, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)
    return transformers.GPT2LMHeadModel(config)


def gpt2_lora():
    import peft

    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=2,
        lora_dropout=0.1,
        target_modules=["c_attn", "c_proj"],
        fan_in_fan_out=True,
    )
    return peft.get_peft_model(gpt2(), lora)


def _sizes():
    widths = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    return {"vocab_size": WORDS, "num_hidden_layers": 1, "max_position_embeddings": 16, **widths}


def bert():
    import transformers

    config = transformers.BertConfig(**_sizes(), num_labels=CLASSES)
    return transformers.BertForSequenceClassification(config)


def llama():
    import transformers

    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**_sizes(), num_key_value_heads=1)
    )


def images(size):
    return lambda rows, _: {"x": torch.randn(rows, 3, size, size), "y": _labels(rows)}


def sentences(rows, length):
    tokens = torch.randint(1, WORDS, (rows, length))
    tokens[::2, -1] = 0
    return {"x": tokens, "y": _labels(rows)}


def masked_sentences(rows, length):
    tokens = sentences(rows, length)["x"]
    return {"x.input_ids": tokens, "x.attention_mask": (tokens != 0).long(), "y": _labels(rows)}


def text(rows, length):
    """Each position's label is the next token."""
    columns = masked_sentences(rows, length)
    return columns | {"y": columns["x.input_ids"].roll(-1, 1)}


def pairs(rows, _):
    return {"x.0": torch.randn(rows, 4), "x.1": torch.randn(rows, 2), "y": _labels(rows)}


def records(rows, _):
    inputs = {"x.measures": torch.randn(rows, 4), "x.ward": torch.randint(WORDS, (rows,))}
    return inputs | {"y": _labels(rows)}


def _labels(rows):
    return torch.randint(CLASSES, (rows,))


class Specimen(NamedTuple):
    build: Callable[[], nn.Module]
    draw: Callable[[int, int], dict]
    style: str = "positional"

    @property
    def factory(self):
        return f"{__name__}:{self.build.__name__}"

    def columns(self, rows, *, length=6, seed=0):
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            return self.draw(rows, length)

    def example(self, rows=2, **options):
        return call_for(self.columns(rows, **options), self.style)


SPECIMENS = {
    "small_vgg": Specimen(SmallVgg, images(8)),
    "resnet18": Specimen(resnet18, images(32)),
    "lstm": Specimen(Lstm, sentences),
    "encoder": Specimen(Encoder, sentences),
    "two_inputs": Specimen(TwoInputs, pairs),
    "dicts": Specimen(Dicts, records, "dict"),
    "tied": Specimen(Tied, sentences),
    "gpt2": Specimen(gpt2, text, "keywords"),
    "gpt2_lora": Specimen(gpt2_lora, text, "keywords"),
    "bert": Specimen(bert, masked_sentences, "keywords"),
    "llama": Specimen(llama, text, "keywords"),
}


def cross_entropy(output, labels):
    """For any specimen: classes are on the last axis, and a dict holds them as `logits`."""
    logits = output if isinstance(output, torch.Tensor) else output["logits"]
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
