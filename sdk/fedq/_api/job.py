"""A learner's arguments as a job."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import entry_points
from typing import Any

import numpy as np
from pydantic import ValidationError
from torch import Tensor, nn

from fedq._api import optimizers
from fedq._planning.checks import require_installed
from fedq._toml import explain
from fedq_common.code import name_of, public_name_of
from fedq_common.errors import InvalidInput
from fedq_common.strategies import BUILT_IN, ENTRY_POINTS
from fedq_common.strategies.base import Strategy
from fedq_protos.job import DataSettings, Job
from fedq_protos.model_spec import LIGHTNING

Table = Mapping[str, Any]

# Until the service has named the model.
_UNSENT = "unsent"


def job_for(
    data: DataSettings,
    loss: str | Callable[..., Any] | Table | None,
    batch_size: int,
    optimizer: optimizers.Optimizer | Table | None,
    strategy: Strategy | str | Table | None,
    seed: int,
    model: Table,
    tables: Mapping[str, Table | bool | None],
) -> Job:
    """Its `rounds` is for each fit to decide."""
    given = {name: as_written(table) for name, table in tables.items() if table is not None}
    for key in {"loss", "optimizer"} & given.get("train", {}).keys():
        raise InvalidInput(f"give {key} as an argument of its own, and not in `train`")
    if optimizer is None:
        is_the_users = (
            given.get("train", {}).get("fit") or given.get("train", {}).get("step") == LIGHTNING
        )
        optimizer = {} if is_the_users else optimizers.Adam()
    if type(optimizer) not in optimizers.NAMES and not isinstance(optimizer, Mapping):
        raise InvalidInput(
            "optimizer must be a fedq.SGD, fedq.Adam or fedq.AdamW, or a dict as in a job file, "
            f"not {optimizer!r:.80}"
        )
    train = {
        "loss": name_of(loss) if callable(loss) else as_written(loss or {}),
        "batch_size": batch_size,
        "optimizer": as_written(optimizer),
    }
    given["train"] = train | given.get("train", {})
    whole = {
        **given,
        "rounds": 1,
        "seed": seed,
        "model": {"file": _UNSENT, **as_written(model)},
        "data": data,
        "strategy": _strategy_table(strategy),
    }
    try:
        job = Job.model_validate(whole)
    except ValidationError as error:
        raise InvalidInput(explain(error, whole)) from None
    require_installed(job)
    return job


def as_written(given: Any) -> Any:
    """As a job file would have it, where functions and classes go by their names."""
    if isinstance(given, Strategy):
        return _strategy_table(given)
    if type(given) in optimizers.NAMES:
        return optimizers.as_table(given)
    if isinstance(given, Mapping):
        return {key: as_written(value) for key, value in given.items()}
    if isinstance(given, list | tuple):
        return [*map(as_written, given)]
    if isinstance(given, Tensor | np.ndarray | np.generic):
        return given.tolist()
    if isinstance(given, os.PathLike):
        return os.fspath(given)
    if isinstance(given, nn.Module):
        raise InvalidInput(
            f"workers import what a job names, and this {type(given).__name__} has no name; give "
            'its class, with any arguments as {"name": ..., "args": {...}}, or a factory'
        )
    return public_name_of(given) if callable(given) else given


def with_defaults(settings: Table) -> dict[str, Any]:
    """An earlier release stored no keys that came after it, and meant their defaults."""
    tables = {key: value for key, value in settings.items() if key in Job.model_fields}
    job = Job.model_validate(tables | {"rounds": 1})
    return dict(settings) | job.model_dump(mode="json", exclude={"rounds"})


def differences(was: Table, now: Table, within: str = "") -> Iterator[str]:
    for key in dict(was) | dict(now):
        before, after = was.get(key), now.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from differences(before, after, f"{within}{key}.")
        elif before != after:
            yield f"{within}{key} was {before!r}, and is now {after!r}"


def _strategy_table(strategy: Strategy | str | Table | None) -> Table | str:
    if not isinstance(strategy, Strategy):
        table: Table | str = as_written(strategy or {})
        return table
    kind = type(strategy)
    names = [name for name, built_in in BUILT_IN.items() if built_in is kind] or [
        entry.name
        for entry in entry_points(group=ENTRY_POINTS)
        if (entry.module, entry.attr) == (kind.__module__, kind.__qualname__)
    ]
    with suppress(InvalidInput):
        names = names or [name_of(kind)]
    if not names:
        raise InvalidInput(
            f"the service and its workers find a strategy by name, so {kind.__name__} must be "
            f"in a module of its own, or installed under the entry-point group {ENTRY_POINTS}"
        )
    return {"name": names[0], "args": strategy.model_dump(mode="json")}
