"""Recurrent and transformer models under DP-SGD, from a job file."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedq_common.data.columns import call_for
from support import menagerie
from support.jobs import Job
from support.privacy import QUIET

pytestmark = pytest.mark.filterwarnings("ignore:There is a perf")

ROWS, BOUND = 5, 1e-3


def without_dropout(name):
    torch.manual_seed(0)
    model = menagerie.SPECIMENS[name].build()
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0
        elif isinstance(layer, nn.LSTM):
            layer.dropout = 0
    return model


def clipped_mean(model, specimen, columns):
    total = 0
    for row in range(ROWS):
        fresh, record = copy.deepcopy(model), {k: v[row : row + 1] for k, v in columns.items()}
        args, kwargs = call_for(record, specimen.style)
        output, labels = fresh(*args, **kwargs), record["y"]
        if not isinstance(output, torch.Tensor):
            output, labels = output.logits[0, :-1], labels[0, 1:]
        functional.cross_entropy(output, labels).backward()
        flat = torch.cat([p.grad.flatten() for p in fresh.parameters() if p.requires_grad])
        assert flat.norm() > BOUND
        total += flat * BOUND / flat.norm()
    return total / ROWS


@pytest.mark.parametrize(
    ("name", "loss", "form"),
    [
        ("lstm", "cross_entropy", "recipe"),
        pytest.param("lstm", "cross_entropy", "graph", marks=pytest.mark.slow),
        pytest.param("gpt2_lora", "next_token", "recipe", marks=pytest.mark.slow),
        pytest.param("gpt2_lora", "next_token", "graph", marks=pytest.mark.slow),
    ],
)
async def test_a_step_follows_the_clipped_gradients_of_plain_pytorch(tmp_path, name, loss, form):
    specimen, model = menagerie.SPECIMENS[name], without_dropout(name)
    columns = specimen.columns(ROWS)
    job = Job(tmp_path, [ROWS], rounds=1, privacy=QUIET | {"max_grad_norm": BOUND})
    np.savez(tmp_path / "0.npz", **{key: column.numpy() for key, column in columns.items()})
    factory = {"factory": f"{__name__}:without_dropout", "args": {"name": name}, "form": form}

    await job.change(model=factory, train={"loss": loss, "optimizer": {"lr": 1 / BOUND}}).run()

    weights = job.weights
    moved = [(p - weights[key]).flatten() for key, p in model.named_parameters() if p.requires_grad]
    expected = clipped_mean(model, specimen, columns) / BOUND
    torch.testing.assert_close(torch.cat(moved), expected, rtol=1e-3, atol=2e-5)
