"""A learner's arguments as a job."""

from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import entry_points
from typing import Any

from pydantic import ValidationError

from fedq._api import optimizers
from fedq._planning.planner import require_installed
from fedq._toml import explain
from fedq_common.code import name_of
from fedq_common.errors import InvalidInput
from fedq_common.strategies import BUILT_IN, ENTRY_POINTS
from fedq_common.strategies.base import Strategy
from fedq_protos.job import DataSettings, Job

Table = Mapping[str, Any]

# Until the service has named the model.
_UNSENT = "unsent"


def job_for(
    data: DataSettings,
    loss: str | Callable[..., Any],
    batch_size: int,
    optimizer: optimizers.Optimizer,
    strategy: Strategy | str | Table | None,
    seed: int,
    model: Table,
    tables: Mapping[str, Table | None],
) -> Job:
    """Its `rounds` is for each fit to decide."""
    given = {name: dict(table) for name, table in tables.items() if table is not None}
    for key in {"loss", "optimizer"} & given.get("train", {}).keys():
        raise InvalidInput(f"give {key} as an argument of its own, and not in `train`")
    if type(optimizer) not in optimizers.NAMES:
        raise InvalidInput(
            f"optimizer must be a fedq.SGD, fedq.Adam or fedq.AdamW, not {optimizer!r:.80}"
        )
    train = {
        "loss": name_of(loss) if callable(loss) else loss,
        "batch_size": batch_size,
        "optimizer": optimizers.as_table(optimizer),
    }
    given["train"] = train | given.get("train", {})
    whole = {
        **given,
        "rounds": 1,
        "seed": seed,
        "model": {"file": _UNSENT, **model},
        "data": data,
        "strategy": _strategy_table(strategy),
    }
    try:
        job = Job.model_validate(whole)
    except ValidationError as error:
        raise InvalidInput(explain(error, whole)) from None
    require_installed(job)
    return job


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
        return dict(strategy) if isinstance(strategy, Mapping) else strategy or {}
    kind = type(strategy)
    names = [name for name, built_in in BUILT_IN.items() if built_in is kind] or [
        entry.name
        for entry in entry_points(group=ENTRY_POINTS)
        if (entry.module, entry.attr) == (kind.__module__, kind.__qualname__)
    ]
    if not names:
        raise InvalidInput(
            f"the service and its workers find a strategy by name, so {kind.__name__} must be "
            f"installed under the entry-point group {ENTRY_POINTS}"
        )
    return {"name": names[0], "args": strategy.model_dump(mode="json")}
