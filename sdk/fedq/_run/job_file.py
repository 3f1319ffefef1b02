"""A job file, with the changes that the command line makes to it."""

import tomllib
from pathlib import Path
from typing import Any

from fedq._toml import read_tables, validated
from fedq_common.errors import InvalidInput
from fedq_protos.job import Job

_NAMED_TABLES = {"partition", "optimizer", "schedule", "strategy", "loss"}


def load_job(path: Path, overrides: list[str]) -> Job:
    tables = read_tables(path, "job")
    for override in overrides:
        _apply(override, tables)
    return validated(Job, tables, path)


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
