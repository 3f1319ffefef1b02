"""Small data and models for the Python API, and the same training in plain PyTorch."""

import copy

import torch
from torch import nn
from torch.utils.data import TensorDataset

from support.jobs import examples

QUIET = {"loss": "cross_entropy", "max_batch_size": 8, "progress": False}
IN_ORDER = QUIET | {"train": {"shuffle": False}}


def records(rows=30, seed=0):
    return TensorDataset(*map(torch.tensor, examples(rows, seed)))


def trained_plainly(model, data, optimizer, epochs, size=8):
    """A trained copy, each epoch's mean loss, and the weights after each step."""
    model = copy.deepcopy(model).train()
    optimizer, losses, steps = optimizer(model.parameters()), [], []
    for _ in range(epochs):
        total = 0.0
        for x, y in zip(*(column.split(size) for column in data.tensors), strict=True):
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(x), y)).backward()
            optimizer.step()
            total += loss.item() * len(x)
            steps.append(copy.deepcopy(model.state_dict()))
        losses.append(total / len(data))
    return model, losses, steps


def weights(model):
    return copy.deepcopy(model.state_dict())


def assert_same_bits(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)
