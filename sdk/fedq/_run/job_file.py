"""Reading a job file, and saying in the file's own terms what is wrong with it."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fedq_common.errors import InvalidInput
from fedq_protos.job import Job
from fedq_protos.settings import unknown

MAX_JOB_BYTES = 2**20


def load_job(path: Path, overrides: list[str]) -> Job:
    try:
        if path.stat().st_size > MAX_JOB_BYTES:
            raise InvalidInput(f"{path} is not a job file: it is over {MAX_JOB_BYTES} bytes")
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"{path} is not valid TOML: {error}") from error
    for override in overrides:
        _apply(override, tables)
    try:
        return Job.model_validate(tables, context={"folder": path.absolute().parent})
    except ValidationError as error:
        raise InvalidInput(f"{path}: {explain(error, tables)}") from error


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


_NAMED_TABLES = {"partition", "optimizer", "schedule", "strategy"}


def explain(error: ValidationError, given: object, within: tuple[str, ...] = ()) -> str:
    """Every problem at once, each under the key that has it."""
    lines = []
    for problem in error.errors():
        key = ".".join([*within, *_keys(problem, given)])
        lines.append(f"{key}: {_sentence(problem)}" if key else _sentence(problem))
    return lines[0] if len(lines) == 1 else "\n  ".join([f"{len(lines)} problems", *lines])


def _keys(problem: ErrorDetails, given: object) -> Iterator[str]:
    """The problem's place, without the steps that are pydantic's and not the file's."""
    for step in problem["loc"]:
        if isinstance(given, dict) and step in given:
            given = given[step]
            yield str(step)
        elif problem["type"] == "missing" and step == problem["loc"][-1]:
            yield str(step)


def _sentence(problem: ErrorDetails) -> str:
    context = problem.get("ctx", {})
    match problem["type"]:
        case "value_error":
            return str(context["error"])
        case "missing":
            return "this key is required"
        case "union_tag_invalid":
            return unknown(
                "name", context["tag"], context["expected_tags"].replace("'", "").split(", ")
            )
        case "model_type" | "union_tag_not_found" | "model_attributes_type" | "dict_type":
            return f"should be a table, not {problem['input']!r:.60}"
    return f"{problem['msg'].removeprefix('Input ')}, not {problem['input']!r:.60}"
