"""`fedq report`: one run or several in one file, from what their folders hold beside the model."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fedq_common.errors import InvalidInput
from fedq_common.files import replacing
from fedq_coordinator.monitoring.event_file import EventFile, prepare_tensorboard
from fedq_coordinator.monitoring.run_record import read_record
from fedq_coordinator.status.comparison import Compared, compare
from fedq_coordinator.status.digest import digest_of
from fedq_coordinator.status.history_file import read_history_file
from fedq_coordinator.status.holders import holder_scores
from fedq_coordinator.status.rendering import render

_REPORT = "report.html"


def write_report(
    folders: Sequence[Path], out: Path | None = None, tensorboard: Path | None = None
) -> Path:
    """Without `out`, one run's goes in its folder, and that of several in the current one."""
    names = _names(folders)
    runs = [_read(folder, name) for folder, name in names.items()]
    report = _place(out or (folders[0] if len(runs) == 1 else Path()))
    if tensorboard:
        prepare_tensorboard(tensorboard)
    page = _of_one(runs[0]) if len(runs) == 1 else render("reports.html", comparison=compare(runs))
    try:
        report.parent.mkdir(parents=True, exist_ok=True)
        with replacing(report) as draft:
            draft.write_bytes(page)
        if tensorboard:
            for name, run in zip(names.values(), runs, strict=True):
                EventFile(tensorboard / name).write(run.history)
    except OSError as error:
        raise InvalidInput(f"cannot write the report: {error}") from None
    return report


def _names(folders: Sequence[Path]) -> dict[Path, str]:
    """Each folder once, with as many of its last parts as tell it from the others."""
    given = {folder.resolve(): folder for folder in folders}
    names: dict[Path, str] = {}
    for size in range(1, 1 + max(len(whole.parts) for whole in given)):
        ends = {whole: "/".join(whole.parts[1:][-size:]) for whole in given}
        repeats = Counter(ends.values())
        names = {whole: end for whole, end in ends.items() if repeats[end] == 1} | names
    return {folder: names[whole] for whole, folder in given.items()}


def _read(folder: Path, name: str) -> Compared:
    record, path = read_record(folder), folder / "history.jsonl"
    # A run may fail before it has a history.
    is_untrained = record and not record.round and not path.exists()
    history = [] if is_untrained else read_history_file(path)
    if not (history or (record and not record.round)):
        raise InvalidInput(f"{path} is empty: the run has not finished a round")
    last = history[-1]["round"] if history else 0
    if record and (record.state == "running" or last > record.round):
        # The record is written as a run starts and as it ends, so the history knows more.
        unended = {"state": "running", "round": last, "rounds": max(last, record.rounds)}
        record = record.model_copy(update=unended | dict.fromkeys(["error", "ended", "best"]))
    return Compared(record.name if record and record.name else name, record, history)


def _place(out: Path) -> Path:
    if out.is_dir():
        return out / _REPORT
    if out.exists() and out.suffix.lower() not in (".html", ".htm"):
        raise InvalidInput(f"--out would replace {out}, which is no HTML file; choose another")
    return out


def _of_one(run: Compared) -> bytes:
    digest, holders = digest_of(run.history), holder_scores(run.history)
    is_private = digest.is_private or bool(run.record and run.record.is_private)
    return render("report.html", run=run, digest=digest, holders=holders, is_private=is_private)
