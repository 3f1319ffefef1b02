"""Telling whether other versions of the libraries built the same model from a recipe.

The weights are sent, so this looks at the rest: how they are arranged, the buffers that no state
dict holds, such as RoPE's frequencies, and the numbers that layers keep, such as a dropout rate.
"""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import Any

import torch
from torch import Tensor, nn

from fedq_protos.forms import Likeness

LIBRARIES = ("peft", "torchvision", "transformers")

# Machines round differently when they compute a table.
_TOLERANCE = 1e-4


def installed_versions() -> dict[str, str]:
    """Without importing any, which takes seconds."""
    versions = {}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def likeness_of(model: nn.Module) -> Likeness | None:
    """None if none of its layers comes from the libraries."""
    used = {library for layer in model.modules() for library in _packages_of(layer)}
    versions = {name: version for name, version in installed_versions().items() if name in used}
    if not versions:
        return None
    numbers, tables = defaultdict[str, list[float]](list), defaultdict[str, list[Tensor]](list)
    # A user's own layer is checked by its source, and may hold anything, such as a count of calls.
    for path, layer in model.named_modules():
        if _packages_of(layer) & set(LIBRARIES) or type(layer).__module__.startswith("torch.nn."):
            for name, value in _numbers_of(layer):
                numbers[_pattern(f"{path}.{name}")].append(value)
            for name in sorted(layer._non_persistent_buffers_set):
                if (buffer := layer._buffers.get(name)) is not None and not buffer.is_meta:
                    tables[_pattern(f"{path}.{name}")].append(buffer)
    return Likeness(
        versions=versions,
        weights=_weights_of(model),
        numbers={name: each[:1] if len(set(each)) == 1 else each for name, each in numbers.items()},
        tables={
            name: _summary(each)
            for name, each in tables.items()
            if each[0].is_floating_point() and each[0].numel()
        },
    )


def difference(sent: Likeness, model: nn.Module) -> str | None:
    """The first thing in which the model is not the one that was described."""
    built = likeness_of(model) or Likeness(versions={}, weights={}, numbers={}, tables={})
    for name in sent.weights | built.weights:
        if sent.weights.get(name) != built.weights.get(name):
            return f"its weights {name!r:.200} are named, tied or frozen otherwise"
    # Versions rename and add these freely, so only a changed value shows anything.
    for name, ours in built.numbers.items():
        theirs = sent.numbers.get(name, ours)
        if len(ours) != len(theirs) or not all(map(math.isclose, ours, theirs)):
            return f"its {name!r:.200} is {_listed(ours)}, not {_listed(theirs)}"
    for name, theirs in sent.tables.items():
        candidates = [built.tables[name]] if name in built.tables else built.tables.values()
        is_constant = math.isclose(theirs[0], theirs[1])  # Such as a mask's filler.
        if not any(_are_close(ours, theirs) for ours in candidates) and (
            name in built.tables or not is_constant
        ):
            return f"its buffer {name!r:.200} has other values"
    return None


def _packages_of(layer: nn.Module) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(layer).__mro__}


def _pattern(name: str) -> str:
    """One name for all repeats of a block, since every task carries the likeness."""
    return re.sub(r"\d+", "*", name.removeprefix("."))


def _weights_of(model: nn.Module) -> dict[str, str]:
    first_names: dict[int, str] = {}
    entries = defaultdict[str, list[object]](list)
    state = model.state_dict(keep_vars=True)
    for name, tensor in sorted(state.items()):
        if isinstance(tensor, Tensor):
            first = first_names.setdefault(id(tensor), name)
            entries[_pattern(name)].append((name, first, tensor.requires_grad))
    return {
        name: hashlib.sha256(repr(each).encode()).hexdigest()[:8] for name, each in entries.items()
    }


def _numbers_of(layer: nn.Module) -> Iterator[tuple[str, float]]:
    for name, value in vars(layer).items():
        if name.startswith("_") or name in ("training", "inplace", "gradient_checkpointing"):
            continue
        # A stride is a tuple, and peft keeps a number for each adapter.
        parts: Any = enumerate(value) if isinstance(value, tuple) else [("", value)]
        for key, part in value.items() if isinstance(value, dict) else parts:
            if isinstance(part, int | float) and math.isfinite(part):
                yield f"{name}.{key}".rstrip("."), float(part)


def _summary(buffers: list[Tensor]) -> list[float]:
    """Nearly on a log scale, or the lowest frequencies would not count."""
    values = torch.cat([buffer.detach().cpu().flatten() for buffer in buffers]).double()
    values = (values * 1e6).nan_to_num().asinh()
    weights = torch.linspace(1, 2, len(values), dtype=torch.float64, device="cpu")
    return [float(values.mean()), float(values @ weights / weights.sum())]


def _are_close(ours: list[float], theirs: list[float]) -> bool:
    return all(abs(a - b) <= _TOLERANCE for a, b in zip(ours, theirs, strict=False))


def _listed(numbers: list[float]) -> str:
    return ", ".join(f"{number:g}" for number in numbers[:8])
