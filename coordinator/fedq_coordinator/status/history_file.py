"""Reading a history.jsonl that has been in a user's hands."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from fedq_common.errors import InvalidInput
from fedq_coordinator.monitoring.status_source import History, Round, figure_keys
from fedq_protos.metrics import SPLITS

_Amount = Annotated[float, Field(ge=0, le=1e100, allow_inf_nan=False)]
_Share = Annotated[float, Field(ge=0, le=1)]


class _LeftOut(BaseModel):
    client: str
    reason: str | None = None


def _only_scores(scores: object) -> object:
    """A holder's confusion matrix is not shown."""
    if not isinstance(scores, dict):
        return scores
    return {key: value for key, value in scores.items() if not isinstance(value, list)}


# By site or client, its own scores.
_ByHolder = dict[str, Annotated[dict[str, float | None], BeforeValidator(_only_scores)]]


class _Round(BaseModel):
    """The keys that are shown, with any further metrics. Others are dropped."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float | list[list[_Amount]]]

    round: Annotated[int, Field(ge=0, lt=2**53)]
    seconds: _Amount = 0
    bytes_up: _Amount = 0
    bytes_down: _Amount = 0
    bytes_data: _Amount = 0
    bytes_state_up: _Amount = 0
    bytes_state_down: _Amount = 0
    train_loss: float | None = None
    train_loss_uncertainty: _Amount = 0
    validation_loss: float | None = None
    validation_loss_uncertainty: _Amount = 0
    validation_accuracy: _Share | None = None
    validation_accuracy_uncertainty: _Amount = 0
    test_loss: float | None = None
    test_loss_uncertainty: _Amount = 0
    test_accuracy: _Share | None = None
    test_accuracy_uncertainty: _Amount = 0
    epsilon: float | None = None
    left_out: list[_LeftOut] = Field(default_factory=list)
    missing_sites: list[str] = Field(default_factory=list)
    sites: _ByHolder = Field(default_factory=dict)
    by_client: _ByHolder = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, line: object) -> object:
        """As pandas writes a key that only other rounds have. A null loss is one not finite."""
        if not isinstance(line, dict):
            return line
        shown = {*cls.model_fields, *figure_keys(line), *(f"{split}_confusion" for split in SPLITS)}
        return {
            key: it
            for key, it in line.items()
            if key in shown
            and (it is not None or (key in cls.model_fields and key.endswith("_loss")))
        }


def read_history_file(path: Path) -> History:
    history: list[Round] = []
    for number, line in _lines(path):
        try:
            record = _Round.model_validate_json(line).model_dump(exclude_unset=True)
        except ValidationError as error:
            raise InvalidInput(f"{path}, line {number}: {_complaint(error)}") from None
        if history and record["round"] <= history[-1]["round"]:
            raise InvalidInput(
                f"{path}, line {number}: round {record['round']} comes after round "
                f"{history[-1]['round']}; a history has each round of one run once, in order"
            )
        history.append(record)
    return history


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with path.open(encoding=encoding) as text:
            yield from ((number, line) for number, line in enumerate(text, 1) if line.strip())
    except (FileNotFoundError, NotADirectoryError):
        raise InvalidInput(
            f"there is no {path}; give the folder that `fedq run` or `fedq export` wrote"
        ) from None
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidInput(f"{path} is garbled: it is not UTF-8 text") from None


def _complaint(error: ValidationError) -> str:
    first = error.errors()[0]
    if not first["loc"]:
        return "it is cut short or garbled; each line must be one JSON object"
    key = ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        return f"it has no `{key}`"
    return f"`{key}` is {json.dumps(first['input']):.60}: {first['msg']}"
