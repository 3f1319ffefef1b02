"""The one run of `fedq run`, as its metrics and its status page see it."""

import time

from fedq._run.display import Display
from fedq_coordinator.monitoring.status_source import History, StatusSource
from fedq_protos.service import RunInfo


class RunStatusSource(StatusSource):
    def __init__(self, display: Display, run: str, name: str, rounds: int) -> None:
        self._display = display
        self._info = RunInfo(
            identifier=run, name=name, kind="train", owner="", created=time.time(), rounds=rounds
        )

    @property
    def has_started(self) -> bool:
        return self._display.dispatcher is not None

    def why_unready(self) -> str | None:
        dispatcher = self._display.dispatcher
        return dispatcher.progress.why_unconnected() if dispatcher else super().why_unready()

    def runs(self) -> list[RunInfo]:
        engine = self._display.engine
        return [self._info.model_copy(update={"round": engine.run.evaluated if engine else 0})]

    async def history(self, run: RunInfo) -> History:
        engine = self._display.engine
        return engine.run.history[: engine.run.evaluated] if engine else []
