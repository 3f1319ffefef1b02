"""A model's outputs as columns that a person reads, and those as cells of a spreadsheet."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedq_protos.model_spec import ModelSpec

PREDICTION = "prediction"

_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def loss_behind(blueprint: ModelSpec) -> object:
    """What says what the outputs are. The user's own step may give them any meaning."""
    if blueprint.own and blueprint.own.evaluate != "loss":
        return None
    return blueprint.loss_options.like or blueprint.loss


def chosen_classes(scores: Tensor, loss: object, classes: list[str] | None) -> list[Any] | None:
    """`scores` has a row for each example."""
    if loss == "bce" and scores.shape[1] == 1:
        chosen = (scores[:, 0] > 0).long()
    elif loss in ("cross_entropy", "nll") or (classes and scores.shape[1] == len(classes) > 1):
        chosen = scores.argmax(1)
    else:
        return None
    return [_name(index, classes) for index in chosen.tolist()]


def probabilities(
    scores: Tensor, loss: object, classes: list[str] | None
) -> dict[str, list[float]]:
    if loss == "bce":
        values = (torch.cat([-scores, scores], 1) if scores.shape[1] == 1 else scores).sigmoid()
    elif loss in ("cross_entropy", "nll"):
        values = scores.softmax(1)
    else:
        return {}
    return {f"p_{_name(index, classes)}": each for index, each in enumerate(values.T.tolist())}


def outputs(scores: Tensor) -> dict[str, list[float]]:
    return {f"output_{index}": each for index, each in enumerate(scores.T.tolist())}


def as_cells(values: Sequence[object]) -> list[str]:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    return [*map(_as_cell, values)]


def _as_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.9g}"
    text = "" if value is None else str(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def _name(index: int, classes: list[str] | None) -> str | int:
    return classes[index] if classes and index < len(classes) else index
