"""What a history does not say of its run: the job, the dates and how it ended. Needs no torch."""

from pathlib import Path
from typing import Any

import tomlkit
from pydantic import AwareDatetime, BaseModel, JsonValue, NonNegativeInt, ValidationError

from fedq_common.errors import InvalidInput
from fedq_common.files import replacing
from fedq_protos.service import RunState

RECORD = "fedq-run.json"
JOB = "job-as-run.toml"

_ABOUT_THE_JOB = """\
# The job as it was run, with every --set applied and every path in full. To run it again, start
# `fedq run` in the folder of the first job file, so that it finds your modules.
"""


class BestRound(BaseModel):
    round: NonNegativeInt
    metric: str


class RunRecord(BaseModel):
    identifier: str
    # Of a service's run. That of `fedq run` goes by its folder.
    name: str = ""
    owner: str = ""
    state: RunState
    error: str | None = None
    started: AwareDatetime | None = None
    ended: AwareDatetime | None = None
    round: NonNegativeInt
    rounds: NonNegativeInt
    best: BestRound | None = None
    # Why it finished before its last round.
    early_stop: str | None = None
    # Then its error is left out, as it may quote a record, and its times are not for publishing.
    is_private: bool
    job: dict[str, JsonValue]
    # As in the plan. They only tell whether two runs had the same files, and are never shown.
    sources: dict[str, str]


def read_record(folder: Path) -> RunRecord | None:
    """None for a folder from before runs had one."""
    path = folder / RECORD
    try:
        return RunRecord.model_validate_json(path.read_bytes().decode("utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        why = "it is not UTF-8 text"
    except ValidationError as error:
        first = error.errors()[0]
        why = ": ".join([*(f"`{key}`" for key in first["loc"][:1]), first["msg"]])
    raise InvalidInput(f"{path} is garbled ({why}); without that file, a report has only curves")


def write_record(folder: Path, record: RunRecord, drafts: Path) -> None:
    with replacing(folder / RECORD, drafts) as draft:
        draft.write_text(record.model_dump_json(indent=2) + "\n", encoding="utf-8")


def write_job(folder: Path, tables: dict[str, JsonValue], drafts: Path) -> None:
    with replacing(folder / JOB, drafts) as draft:
        text = _ABOUT_THE_JOB + tomlkit.dumps(_without_nulls(tables))
        draft.write_text(text, encoding="utf-8")


def _without_nulls(value: Any) -> Any:
    """TOML has none. Only a job from Python can have one in a list."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return ["None" if each is None else _without_nulls(each) for each in value]
    return value
