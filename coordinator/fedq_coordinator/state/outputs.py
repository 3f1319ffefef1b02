"""The files that a user takes from a run. Each is derived from the store."""

import json
import os
import shutil
from pathlib import Path

from fedq_common.files import replacing
from fedq_common.tensors import Tensors, save_tensors
from fedq_coordinator.state.personal_layers import mean_personal_layers, personal_layers
from fedq_coordinator.state.plan import Record
from fedq_coordinator.state.store import StoredRun

MODEL = "model.safetensors"
BEST = "best.safetensors"
HISTORY = "history.jsonl"
LAYOUT = "layout.json"
CHECKPOINTS = "checkpoints"
NO_BEST = "best model, which takes validation data or checkpoints.best"


class Outputs:
    def __init__(self, folder: Path, run: StoredRun, drafts: Path | None = None) -> None:
        self._folder, self._run = folder, run
        self._drafts = drafts or run.blobs.folder

    def write_model(self, name: str = MODEL) -> None:
        """The last committed weights, under every name that the user's module expects."""
        plan, blobs = self._run.plan, self._run.blobs
        tensors = blobs.load(self._run.head.weights) | blobs.load(plan.blueprint.frozen)
        tensors |= mean_personal_layers(self._run)
        self._save(tensors, self._folder / name)
        for client, layers in personal_layers(self._run):
            (folder := _personal(self._folder / name)).mkdir(exist_ok=True)
            self._save(layers, folder / f"{client}.safetensors")

    def _save(self, tensors: Tensors, path: Path) -> None:
        aliases = self._run.plan.aliases.items()
        tensors |= {alias: tensors[first] for alias, first in aliases if first in tensors}
        with replacing(path, drafts=self._drafts) as draft:
            save_tensors(tensors, draft)

    def write_layout(self) -> None:
        if known := self._run.plan.layout.model_dump(exclude_none=True):
            with replacing(self._folder / LAYOUT, drafts=self._drafts) as draft:
                draft.write_text(json.dumps(known, indent=2, ensure_ascii=False), encoding="utf-8")

    def for_publishing(self) -> list[Path]:
        """Some may not exist. Under privacy the history is not one, for the times in it."""
        history = [] if self._run.plan.job.privacy else [HISTORY]
        return [self._folder / name for name in (MODEL, BEST, LAYOUT, *history)]

    def write_checkpoint(self, is_due: bool) -> None:
        """If it is due, or the job asks for one."""
        settings, number = self._run.plan.job.checkpoints, self._run.head.round
        if not is_due and (not settings.every or number % settings.every):
            return
        (self._folder / CHECKPOINTS).mkdir(exist_ok=True)
        self.write_model(checkpoint_name(number))
        if settings.keep and settings.every:
            oldest = self._folder / checkpoint_name(number - settings.keep * settings.every)
            oldest.unlink(missing_ok=True)
            shutil.rmtree(_personal(oldest), ignore_errors=True)

    def write_history(self, records: list[Record]) -> None:
        with replacing(self._folder / HISTORY, drafts=self._drafts) as draft:
            draft.write_text("".join(map(_line, records)))

    def append_history(self, record: Record) -> None:
        path = self._folder / HISTORY
        whole = path.stat().st_size if path.exists() else 0
        try:
            with path.open("a") as history:
                history.write(_line(record))
        except OSError:
            os.truncate(path, whole)  # A full disk must not leave half a line.
            raise


def _personal(model: Path) -> Path:
    return model.with_suffix(".personal")


def checkpoint_name(number: int) -> str:
    return f"{CHECKPOINTS}/round-{number:05d}.safetensors"


def checkpoints_in(folder: Path) -> list[int]:
    files = (folder / CHECKPOINTS).glob("round-*.safetensors")
    return sorted(int(file.stem.removeprefix("round-")) for file in files)


def read_history(folder: Path) -> list[Record]:
    path = folder / HISTORY
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def read_last_records(folder: Path, count: int) -> list[Record]:
    """Without reading the rest."""
    with (folder / HISTORY).open("rb") as history:
        size, reach, lines = history.seek(0, os.SEEK_END), 0, [b""]
        # The first piece may be the end of a line, and the last the start of one.
        while len(lines) < count + 2 and reach < size:
            reach = min(size, max(4096, 4 * reach))
            history.seek(size - reach)
            lines = history.read(reach).split(b"\n")
    return [json.loads(line) for line in lines[-count - 1 : -1]]


def _line(record: Record) -> str:
    return json.dumps(record, allow_nan=False) + "\n"
