"""Reading a file of settings, and saying in the file's own terms what is wrong with it."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fedq_common.errors import InvalidInput
from fedq_protos.settings import Settings, unknown

Kind = TypeVar("Kind", bound=Settings)

MAX_FILE_BYTES = 2**20


def read_tables(path: Path, what: str) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InvalidInput(f"{path} is not a {what} file: it is over {MAX_FILE_BYTES} bytes")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"{path} is not valid TOML: {error}") from error


def job_name(file: Path) -> str:
    return file.absolute().parent.name if file.stem == "job" else file.stem


def validated(kind: type[Kind], tables: dict[str, Any], path: Path) -> Kind:
    try:
        return kind.model_validate(tables, context={"folder": path.absolute().parent})
    except ValidationError as error:
        raise InvalidInput(f"{path}: {explain(error, tables)}") from error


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
