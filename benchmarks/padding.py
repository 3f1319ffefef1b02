"""A round of LoRA on rows of mixed length, beside the same rows all padded to the longest.

    python benchmarks/padding.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--rows 1000]

Lengths are log-normal, as those of instruction data tend to be. It exits with status 1 if padding
each batch to its own longest row is not at least twice as fast.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from transformers import AutoTokenizer

BATCH, STEPS, MEDIAN_WORDS, SIGMA, MOST_WORDS, TARGET = 4, 8, 40, 0.8, 510, 2.0
JOB = """
rounds = 2
[model]
pretrained = "{model}"
lora = {{ r = 8 }}
[train]
batch_size = {batch}
steps = {steps}
optimizer = {{ name = "adamw", lr = 1e-4 }}
threads = {threads}
[data]
{data}
"""
DATA = {
    "to each batch's longest": 'train = "rows.jsonl"\ntext = { prompt = "q", completion = "a" }',
    "to the longest of all": 'train = "rows.npz"',
}


def write_rows(folder: Path, model: str, count: int) -> list[int]:
    """The same tokens and labels in both files. Returns their lengths."""
    words = np.random.default_rng(0).lognormal(np.log(MEDIAN_WORDS), SIGMA, count)
    halves = words.clip(4, MOST_WORDS).astype(int) // 2
    prose = iter(cycle(word for word in " ".join(topics.values()).split() if word.isalpha()))
    rows = [{key: " ".join(islice(prose, half)) for key in "qa"} for half in halves]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompts = [tokenizer(row["q"]).input_ids for row in rows]
    answers = [
        [*tokenizer(row["a"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        for row in rows
    ]
    lengths = [len(prompt + answer) for prompt, answer in zip(prompts, answers, strict=True)]
    tokens, labels = np.zeros((count, max(lengths)), int), np.full((count, max(lengths)), -100)
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        tokens[row, : lengths[row]], labels[row, len(prompt) : lengths[row]] = (
            prompt + answer,
            answer,
        )
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(int)
    np.savez(folder / "rows.npz", y=labels, **{"x.input_ids": tokens, "x.attention_mask": mask})
    return lengths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=2)
    options, seconds = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        lengths = write_rows(folder := Path(name), options.model, options.rows)
        print(f"{min(lengths)} to {max(lengths)} tokens a row, {np.mean(lengths):.0f} on average")
        for number, (padding, data) in enumerate(DATA.items()):
            job, out = folder / f"{number}.toml", folder / str(number)
            job.write_text(
                JOB.format(
                    model=options.model,
                    batch=BATCH,
                    steps=STEPS,
                    threads=options.threads,
                    data=data,
                )
            )
            command = ["run", str(job), f"--out={out}", f"--device={options.device}"]
            subprocess.run(
                [sys.executable, "-m", "fedq", *command], check=True, capture_output=True
            )
            last = json.loads((out / "history.jsonl").read_text().splitlines()[-1])
            seconds.append(last["seconds"])
            print(
                f"padded {padding}: {last['seconds']:.1f} s a round, loss {last['train_loss']:.4f}"
            )
    print(f"{seconds[1] / seconds[0]:.2f} times as fast")
    sys.exit(seconds[1] / seconds[0] < TARGET)


if __name__ == "__main__":
    main()
