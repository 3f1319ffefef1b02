"""A file of options: at the top for every command that has them, or in a command's own table."""

import os.path
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

from fedq._toml import read_tables
from fedq_common.errors import InvalidInput
from fedq_common.transport.address import with_files_beside
from fedq_protos.settings import unknown


class SettingsFile:
    def __init__(self, path: Path, known: Mapping[str, Set[str]]) -> None:
        """`known` has each command's keys."""
        self._path = path
        content = read_tables(path, "settings")
        tables = {name: table for name, table in content.items() if isinstance(table, dict)}
        shared = {key: value for key, value in content.items() if key not in tables}
        self._shared = self._checked(shared, set[str]().union(*known.values()), "key")
        for name in tables.keys() - known.keys():
            raise InvalidInput(f"{path}: {unknown('table', name, known)}")
        self._tables = {
            name: self._checked(table, known[name], f"key in [{name}]")
            for name, table in tables.items()
        }

    def _checked(self, table: dict[str, Any], keys: Set[str], what: str) -> dict[str, Any]:
        checked = {key.replace("-", "_"): value for key, value in table.items()}
        if strays := [unknown(what, key, keys) for key in checked if key not in keys]:
            raise InvalidInput(f"{self._path}: {' '.join(strays)}")
        if len(checked) < len(table):
            raise InvalidInput(f"{self._path}: a {what} is given twice, with - and with _")
        return checked

    def words(self, command: str, key: str) -> list[str] | None:
        """The values as they would be typed after the flag."""
        value = (self._shared | self._tables.get(command, {})).get(key)
        if value is None:
            return None
        if key == "broker":
            return [_broker(value, self._path)]
        if key == "public_url" and isinstance(value, str):
            # Its other files are the receiver's.
            return [with_files_beside(value, self._path, ["cafile"])]
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(each, str | int | float) for each in values):
            raise InvalidInput(f"{self._path}: `{key}` must be text, a number, true or false")
        return [str(each) for each in values]

    def beside(self, place: str) -> str:
        if "://" in place:
            return place
        return str(self._path.absolute().parent / os.path.expanduser(place))  # noqa: PTH111


def broker_in(path: Path) -> str:
    if (given := read_tables(path, "settings").get("broker")) is None:
        raise InvalidInput(f"{path} has no `broker`")
    return _broker(given, path)


def _broker(given: object, path: Path) -> str:
    urls: list[Any] = given if isinstance(given, list) else [given]
    if not urls or not all(isinstance(each, str) for each in urls):
        raise InvalidInput(f"{path}: `broker` must be a URL in quotes, or a list of them")
    return "local" if urls == ["local"] else with_files_beside(",".join(urls), path)
