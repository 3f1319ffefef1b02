"""`fedq report`: a run's curves in one file, from its history alone."""

from pathlib import Path

from fedq_common.errors import InvalidInput
from fedq_common.files import replacing
from fedq_coordinator.monitoring.event_file import EventFile, prepare_tensorboard
from fedq_coordinator.status.digest import digest_of
from fedq_coordinator.status.history_file import read_history_file
from fedq_coordinator.status.rendering import render


def write_report(folder: Path, tensorboard: Path | None) -> Path:
    history, name = read_history_file(folder / "history.jsonl"), folder.resolve().name
    if tensorboard:
        prepare_tensorboard(tensorboard)
    page = render("report.html", name=name, digest=digest_of(history))
    try:
        with replacing(report := folder / "report.html") as draft:
            draft.write_bytes(page)
        if tensorboard:
            EventFile(tensorboard / name).write(history)
    except OSError as error:
        raise InvalidInput(f"cannot write the report: {error}") from None
    return report
