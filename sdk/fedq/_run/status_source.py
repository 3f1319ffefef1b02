"""The one run of `fedq run`, as its metrics and its status page see it."""

import time
from functools import cached_property

from fedq._run.display import Display
from fedq._run.run_folder import record_in
from fedq_common.concurrency import in_thread
from fedq_coordinator.monitoring.recording import record_of
from fedq_coordinator.monitoring.run_record import RunRecord
from fedq_coordinator.monitoring.status_source import History, StatusSource, WaitingRequest
from fedq_protos.service import RunInfo


class RunStatusSource(StatusSource):
    def __init__(self, display: Display, run: str, name: str, rounds: int) -> None:
        self._display = display
        self._info = RunInfo(
            identifier=run, name=name, kind="train", owner="", created=time.time(), rounds=rounds
        )

    @property
    def knows_its_runs(self) -> bool:
        return self._display.engine is not None

    @property
    def has_started(self) -> bool:
        return self._display.dispatcher is not None

    def why_unready(self) -> str | None:
        dispatcher = self._display.dispatcher
        return dispatcher.progress.why_unconnected() if dispatcher else super().why_unready()

    def runs(self) -> list[RunInfo]:
        if not self._display.engine:
            return [self._info]
        known = {"round": len(self._history()), "created": self._first_started}
        return [
            self._info.model_copy(update=known | (self.ending._asdict() if self.ending else {}))
        ]

    @cached_property
    def _first_started(self) -> float:
        """Before this command, if it resumes the run."""
        assert self._display.engine
        run = self._display.engine.run
        record = record_in(run.folder.parent, run)
        return record.started.timestamp() if record and record.started else self._info.created

    async def history(self, run: RunInfo) -> History:
        return self._history()

    def _history(self) -> History:
        if not (engine := self._display.engine):
            return []
        return engine.run.history if self.ending else engine.run.history[: engine.run.evaluated]

    async def record(self, run: RunInfo) -> RunRecord | None:
        engine = self._display.engine
        return await in_thread(record_of, run, engine.run) if engine else None

    def waiting_requests(self) -> list[WaitingRequest]:
        asking = None if self._display.engine or self.ending else self._display.dispatcher
        obstacle = asking and asking.progress.obstacle()
        return [WaitingRequest("", obstacle)] if obstacle else []
