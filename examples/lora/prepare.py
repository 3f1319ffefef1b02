"""Tokenise Python's own language reference, which comes with the interpreter, for two clients."""

from pathlib import Path
from pydoc_data.topics import topics

from safetensors.torch import save_file
from transformers import AutoTokenizer

HERE = Path(__file__).parent
LENGTH = 64

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
text = " ".join(" ".join(topics.values()).split())
tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
passages = tokens.unfold(0, LENGTH, LENGTH)
for split, rows in {"test": passages[::100], "train": passages[1::2]}.items():
    # An input's name is the model's argument. The loss next_token does the shifting of y.
    save_file({"x.input_ids": rows.clone(), "y": rows.clone()}, HERE / f"{split}.safetensors")
