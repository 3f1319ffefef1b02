"""The base of everything a person writes by hand."""

import os.path
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is not known, and what was probably meant."""
    choices = sorted(known)
    if nearest := get_close_matches(name.lower(), choices, n=1):
        return f"unknown {what} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {what} {name!r}; the choices are: {', '.join(choices) or 'none'}"


def beside_the_file(path: str, info: ValidationInfo) -> str:
    expanded = os.path.expanduser(path)  # noqa: PTH111 (Path's raises for an unknown user)
    return str(info.context["folder"] / expanded) if info.context else path


def as_table(given: Any, default: str) -> Any:
    """Let `"iid"` stand for `{ name = "iid" }`, and a table go without the default's name."""
    if isinstance(given, dict):
        return {"name": default} | given
    return {"name": given} if isinstance(given, str) else given


def named(default: str) -> BeforeValidator:
    return BeforeValidator(lambda given: as_table(given, default))


BelowOne = Annotated[float, Field(ge=0, lt=1)]
LISTED = BeforeValidator(lambda given: given if isinstance(given, list) else [given])


class Settings(BaseModel):
    """Immutable, strictly typed values, among which an unknown key is an error."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            strays = [key for key in given if key not in cls.model_fields]
            if strays:
                raise ValueError(" ".join(unknown("key", key, cls.model_fields) for key in strays))
        return given
