"""A job file, with the changes that the command line makes to it."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from fedq._toml import read_tables, validated
from fedq_common.errors import InvalidInput
from fedq_protos.job import DataSettings, Job, RoundSettings
from fedq_protos.settings import Settings

_NAMED_TABLES = {"partition", "optimizer", "schedule", "strategy", "loss"}


class JobData(Settings):
    """The keys of a job that say which rows it trains on."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    data: DataSettings
    privacy: dict[str, Any] | None = None
    round: RoundSettings = RoundSettings()
    secure_aggregation: bool = False

    @model_validator(mode="after")
    def _names_its_data(self) -> Self:
        if not self.data.has_examples or bool(self.data.sites) != bool(self.data.dataset):
            raise ValueError("data: give one of `train`, `factory`, or `sites` with `dataset`")
        return self


def load_job(path: Path, overrides: list[str]) -> Job:
    return validated(Job, with_overrides(read_tables(path, "job"), overrides), path)


def load_job_data(path: Path, overrides: list[str]) -> JobData:
    tables = with_overrides(read_tables(path, "job"), overrides)
    others = Job.model_fields.keys() - JobData.model_fields.keys()
    return validated(JobData, {k: v for k, v in tables.items() if k not in others}, path)


def with_overrides(tables: dict[str, Any], overrides: list[str]) -> dict[str, Any]:
    for override in overrides:
        _apply(override, tables)
    return tables


def _apply(override: str, tables: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    *parents, leaf = key.strip().split(".")
    if not equals or not leaf:
        raise InvalidInput(f"--set {override}: expected KEY=VALUE, such as train.epochs=2")
    for parent in parents:
        if isinstance(tables.setdefault(parent, {}), str) and parent in _NAMED_TABLES:
            tables[parent] = {"name": tables[parent]}
        if not isinstance(tables := tables[parent], dict):
            raise InvalidInput(f"--set {override}: {parent} is not a table")
    try:
        tables[leaf] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        tables[leaf] = text  # A shell has taken the quotes off a string.
