"""A history as TensorBoard reads it."""

import math
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import structlog

from fedq_common.errors import InvalidInput, one_line
from fedq_coordinator.monitoring.status_source import History, Round, curves_of

log = structlog.get_logger()

# TensorBoard reads any file with `tfevents` in its name.
_NAME = "events.out.tfevents.fedq"


def prepare_tensorboard(folder: Path) -> None:
    if find_spec("tensorboard") is None:
        raise InvalidInput("--tensorboard needs TensorBoard: pip install 'fedq[tensorboard]'")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InvalidInput(f"--tensorboard: cannot write in {folder}: {error.strerror}") from None


class EventFile:
    """Like history.jsonl it is written anew at each start, so each round is in it once. The same
    rounds give the same bytes, so a TensorBoard that has the file open keeps its place.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / _NAME
        self._rounds = 0
        self._clock = 0.0

    def write(self, history: History) -> None:
        """Add the rounds that it lacks. Blocks."""
        from tensorboard.summary.writer import record_writer  # type: ignore[import-untyped]

        written, self._rounds = self._rounds, 0  # After an error, the next call starts over.
        if not written:
            self._clock = 0
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab" if written else "wb") as file:
            for record in history[written:]:
                record_writer.RecordWriter(file).write(self._event(record).SerializeToString())
        self._rounds = len(history)

    def keep_up(self, history: History) -> None:
        """A run does not fail for the sake of its curves."""
        try:
            self.write(history)
        except OSError as error:
            log.warning("cannot write for TensorBoard", reason=one_line(error))

    def _event(self, record: Round) -> Any:
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]

        # A history has no dates, and the times of a run with DP are not for publishing.
        self._clock += 0 if "epsilon" in record else record.get("seconds", 0)
        event = Event(step=record["round"], wall_time=self._clock)
        for title, names in curves_of([record]).items():
            for key in names:
                value = math.nan if record[key] is None else record[key]
                event.summary.value.add(tag=f"{title}/{names[key]}", simple_value=value)
        return event
