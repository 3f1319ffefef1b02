"""Generated sentences in which each word is tagged as a place, or as not one."""

import random

from transformers import AutoTokenizer

PLACES = ["oslo", "lima", "cairo", "quito", "perth", "dakar", "ulaanbaatar"]
WORDS = ["the", "parcel", "went", "from", "to", "by", "train", "then", "stayed", "in", "late"]


class Sentences:
    def __init__(self, tokenizer, count, seed):
        draw = random.Random(seed)
        self.rows = [draw.choices(PLACES + WORDS, k=draw.randint(3, 14)) for _ in range(count)]
        self.tokenizer = tokenizer

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        words = self.rows[index]
        tokens = self.tokenizer(words, is_split_into_words=True)
        labels = [-100 if at is None else int(words[at] in PLACES) for at in tokens.word_ids()]
        return {"input_ids": tokens.input_ids, "labels": labels}


def load(tokenizer, seed=0):
    loaded = AutoTokenizer.from_pretrained(tokenizer)
    return {"train": Sentences(loaded, 64, seed), "test": Sentences(loaded, 16, seed + 1000)}
