"""A run's settings as they are shown, and those in which several runs differ."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedq_coordinator.monitoring.redaction import names_a_secret, without_logins
from fedq_coordinator.monitoring.run_record import RunRecord

# By a key such as train.optimizer.lr.
Settings = dict[str, str]

_UNSET = "not set"
# What counts is their content, so a copy of a folder has the same settings.
_FILE_KEYS = ("data.train", "data.validation", "data.test", "model.file", "model.weights")
_SUMMARY_KEYS = 3
_SUMMARY_VALUE = 30


def settings_of(record: RunRecord) -> Settings:
    return _shown(record.job)


def _shown(table: Mapping[str, Any]) -> Settings:
    return {
        key: "(hidden)" if is_secret else _text(value) for key, value, is_secret in _flat(table)
    }


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, bool]]:
    for key, value in table.items():
        if isinstance(value, dict) and not names_a_secret(key):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None and value != []:
            yield f"{prefix}{key}", value, names_a_secret(key)


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    if isinstance(value, dict):  # As a metric, or a group of parameters.
        parts = _shown(value)
        name = parts.pop("name", "")
        others = [f"{k} = {v}" for k, v in parts.items() if (k, v) != ("takes", "predictions")]
        return f"{name} ({', '.join(others)})".lstrip() if others else name
    return without_logins(value) if isinstance(value, str) else json.dumps(value)


def differing(records: Sequence[RunRecord]) -> list[Settings]:
    """For each run, its value of every setting that is not the same in all."""
    tables = [settings_of(each) for each in records]
    _account_for_what_is_hidden(records, tables)
    for key in dict.fromkeys(key for each in records for key in each.sources):
        _account_for_content(key, [each.sources.get(key) for each in records], tables)
    keys = dict.fromkeys(key for table in tables for key in table)
    unlike = [key for key in keys if len({table.get(key) for table in tables}) > 1]
    return [{key: table.get(key, _UNSET) for key in unlike} for table in tables]


def _account_for_what_is_hidden(records: Sequence[RunRecord], tables: list[Settings]) -> None:
    """Values that are only shown alike get numbers, so that their runs are not taken for one."""
    shown_as: dict[tuple[str, str], list[Any]] = {}
    for record, table in zip(records, tables, strict=True):
        for key, value, _ in _flat(record.job):
            if value not in (seen := shown_as.setdefault((key, table[key]), [])):
                seen.append(value)
            if number := seen.index(value):
                table[key] += f" (value {number + 1})"


def _account_for_content(key: str, hashes: list[str | None], tables: list[Settings]) -> None:
    """Equal files get one name, and a name whose content has changed gets versions."""
    names: dict[str, Settings] = {}
    versions: dict[str, list[str]] = {}
    known = [(content, table) for content, table in zip(hashes, tables, strict=True) if content]
    for content, table in known:
        own = {k: v for k, v in table.items() if k == key or k.startswith(f"{key}.")}
        if key in _FILE_KEYS:
            table.update(own := names.setdefault(content, own))
        if content not in (seen := versions.setdefault(str(own), [])):
            seen.append(content)
        if version := seen.index(content):
            table[key] = f"{table.get(key, '')} (other content, version {version + 1})".lstrip()


def summary(settings: Settings) -> str:
    """Short enough to stand beside a run's name."""
    leaves = [key.removesuffix(".name").rpartition(".")[2] for key in settings]
    said = [
        f"{leaf if leaves.count(leaf) == 1 else key} = {_end_of(value)}"
        for leaf, (key, value) in zip(leaves, settings.items(), strict=True)
    ]
    more = f" and {len(said) - _SUMMARY_KEYS} more" if len(said) > _SUMMARY_KEYS else ""
    return ", ".join(said[:_SUMMARY_KEYS]) + more


def _end_of(value: str) -> str:
    """Paths differ at their ends."""
    return value if len(value) <= _SUMMARY_VALUE else f"…{value[1 - _SUMMARY_VALUE :]}"
