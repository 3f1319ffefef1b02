"""The tutorials, followed from their Markdown in an empty folder.

A block that starts with `# NAME` is a file, an `sh` block is commands, and a `text` block is what
the commands before it print.
"""

import csv
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import fedq
from fedq_coordinator.state.outputs import read_history
from support.guarded import invoke
from support.processes import TESTS, environment

TUTORIALS = TESTS.parent / "docs" / "tutorials"


def in_a_shell(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = environment(PATH=path)
    ended = subprocess.run(command, shell=True, env=variables, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def in_this_process(command):
    """Spares each command the seconds that torch takes to import."""
    match shlex.split(command):
        case ["fedq", *words]:
            return invoke(*words)
        case ["python", script]:
            with redirect_stdout(io.StringIO()) as printed:
                runpy.run_path(script, run_name="__main__")
            return printed.getvalue()
    return in_a_shell(command)


@pytest.fixture(params=[in_this_process, pytest.param(in_a_shell, marks=pytest.mark.slow)])
def follow(request, tmp_path, monkeypatch, with_workers):
    def follow(page):
        text, printed = (TUTORIALS / page).read_text(), ""
        for kind, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.S | re.M):
            if kind == "sh":
                printed = "".join(map(request.param, block.splitlines()))
            elif kind == "text":
                assert block in printed
            else:
                Path(re.match(r"# (\S+)\n", block)[1]).write_text(block)

    monkeypatch.chdir(tmp_path)
    yield follow
    for name in ("digits_client", "digits_module"):
        sys.modules.pop(name, None)


def test_tables(follow):
    follow("tables.md")

    scores = read_history(Path("runs/job"))[-1]["sites"]
    assert min(scores[site]["test_accuracy"] for site in ("north", "south")) > 0.85
    with Path("predictions.csv").open() as file:
        rows = [(row["patient"], row["prediction"]) for row in csv.DictReader(file)]
    assert rows == [("A", "no"), ("B", "yes")]
    assert "<svg" in Path("runs/job/report.html").read_text()


def test_a_language_model(follow):
    from transformers import AutoConfig

    try:
        AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError:
        if os.environ.get("CI"):
            raise
        pytest.skip("needs the Hugging Face hub")

    follow("language-model.md")

    first, *_, last = read_history(Path("runs/job"))
    assert last["test_loss"] < 0.1 < first["test_loss"]
    assert last["bytes_down"] < first["bytes_down"] / 100
    assert Path("adapter/adapter_model.safetensors").stat().st_size < 2**20


def test_flower_and_lightning(follow):
    follow("flower-and-lightning.md")

    assert read_history(Path("runs/flower"))[-1]["test_accuracy"] > 0.85
    assert load_file("runs/flower/model.safetensors")["0"].shape == (10, 64)
    accuracy = read_history(Path("runs/lightning"))[-1]["validation_accuracy"]
    module = fedq.load("runs/lightning")
    x, y = runpy.run_path("digits_module.py")["datasets"]()["validation"].tensors
    assert (module.layer(x).argmax(1) == y).float().mean().item() == pytest.approx(accuracy)
    assert accuracy > 0.9
