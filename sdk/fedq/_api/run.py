"""A run on the service, as seen by whoever follows it."""

import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fedq._api.bars import round_bar
from fedq._api.service_client import ServiceClient, made
from fedq._api.transfer import transferring
from fedq_common.errors import InvalidInput, RunFailed, RunStopped, TimedOut
from fedq_common.files import blob_of
from fedq_coordinator.monitoring.status_source import figure_keys
from fedq_protos import service as calls
from fedq_protos.service import RunInfo, RunState, RunStatus

# One line of history.jsonl.
Record = dict[str, Any]

# A working worker is heard from at least this often.
_HEARTBEAT_SECONDS = 2
_FIRST_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Metric:
    """A run's latest figure. `batch` and `epoch` count from 0, within one call of `fit`."""

    name: str
    value: float | None  # None until there is one
    uncertainty: float
    batch: int
    epoch: int
    nb_batches: int
    nb_epochs: int
    state: RunState
    history: list[Record] = field(repr=False)

    def __float__(self) -> float:
        return math.nan if self.value is None else self.value


class Run:
    """A handle on a run, which goes on whether or not anybody holds one."""

    def __init__(self, service: ServiceClient, info: RunInfo) -> None:
        self._service, self._info = service, info
        self.identifier, self.name, self.owner = info.identifier, info.name, info.owner
        self.kind: str = info.kind
        self.model: str | None = info.model

    def __repr__(self) -> str:
        return f"Run({self.identifier!r}, name={self.name!r}, kind={self.kind!r})"

    @property
    def state(self) -> RunState:
        """running, finished, failed or stopped"""
        return get_status(self._service, self.identifier).run.state

    @property
    def history(self) -> list[Record]:
        """One dict for each round so far, with the keys of history.jsonl."""
        return get_status(self._service, self.identifier).history

    @property
    def checkpoints(self) -> list[int]:
        """The rounds of which a copy of the model was kept."""
        return get_status(self._service, self.identifier).checkpoints

    def stop(self) -> None:
        """Returns once the run has ended. Its last round is kept."""
        self._service.call(calls.Stop(run=self.identifier), RunInfo)

    def resume(
        self,
        *,
        deadline: float | None = None,
        min_clients: int | None = None,
        stall_timeout: float | None = None,
    ) -> None:
        """Let a stopped or failed run go on to where it was meant to end.

        Each argument changes that key of the job's [round]. 0 removes a deadline or a quorum.
        """
        given = {"deadline": deadline, "min_clients": min_clients, "stall_timeout": stall_timeout}
        waiting = {key: value or None for key, value in given.items() if value is not None}
        self._info = self._service.call(resume_call(self.identifier, waiting), RunInfo)

    def delete(self) -> None:
        """Remove an ended run, with its history and checkpoints."""
        self._service.call(calls.Delete(kind="run", identifier=self.identifier), calls.Done)

    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        progress: bool = False,
        format: Literal["peft", "hf", "onnx"] | None = None,
        model: Literal["last", "best"] | int = "last",
    ) -> list[Path]:
        """Write the files that `fedq run` would leave, or else the model in a library's format."""
        folder = Path(folder)
        if format:
            from fedq._api.model_formats import export_model  # It imports torch.

            return export_model(self, format, folder, model, overwrite=overwrite)
        if model != "last":
            raise InvalidInput("`model` chooses the weights for a `format`; give one")
        with transferring(
            self._service, f"Fetching {self.identifier}" if progress else None
        ) as moving:
            blobs = moving.export("outputs", self.identifier).blobs
            try:
                for name, blob in blobs.items():
                    if (
                        not overwrite
                        and (folder / name).exists()
                        and blob_of(folder / name) != blob
                    ):
                        raise InvalidInput(
                            f"{folder / name} exists; choose another folder, or ask to overwrite"
                        )
                moving.download(blobs, folder)
            except TimedOut:  # As a TimeoutError, it is an OSError too.
                raise
            except OSError as error:
                raise InvalidInput(f"cannot write under {folder}: {error.strerror}") from error
        return sorted(folder / name for name in blobs)

    def wait(
        self,
        timeout: float | None = 60.0,
        poll_delay: float = 0.2,
        *,
        progress: bool = False,
        callbacks: Iterable[Callable[[Record], object]] = (),
    ) -> list[Record]:
        """Follow the run to its end, and return the rounds of its latest fit.

        Each callback gets each of those rounds, in order. `timeout` is the longest wait without
        progress, in seconds; the time that tasks spend waiting for a worker does not count.
        With None, only the connection's own timeout applies.
        """
        check_waiting(timeout, poll_delay)
        callbacks, delay = list(callbacks), _FIRST_POLL_SECONDS
        status = get_status(self._service, self.identifier, patience=timeout)
        info, watchdog = status.run, timeout and _Watchdog(status, timeout)
        first = told = info.leg.after_round if info.leg else 0
        label = f"{info.name} ({info.kind})" if progress else None
        with round_bar(label, max(0, info.round - first), info.rounds - first) as bar:
            while True:
                info = status.run
                for record in status.history[told:]:
                    told += 1
                    for callback in callbacks:
                        callback(dict(record))
                latest = headline(status.history[-1]) if status.history else ""
                bar.set_postfix_str(status.waiting or latest, refresh=False)
                bar.update(max(0, info.round - first - bar.n))
                bar.refresh()
                if info.state != "running":
                    break
                if watchdog:
                    watchdog.check(status)
                time.sleep(delay := min(delay * 1.5, poll_delay))
                status = get_status(self._service, self.identifier, status.history, timeout)
        raise_if_unfinished(info)
        return status.history[first:]


def resume_call(
    run: str,
    waiting: dict[str, Any],
    pace: calls.FitRequest | None = None,
    device: calls.Device | None = None,
) -> calls.Resume:
    call = calls.Resume(run=run, pace=pace, device=device)
    return made(calls.ResumeChanged, **dict(call), waiting=waiting) if waiting else call


def check_waiting(timeout: float | None, poll_delay: float) -> None:
    if not ((timeout is None or timeout > 0) and poll_delay > 0):
        raise InvalidInput(f"timeout and poll_delay must be above 0, not {timeout}, {poll_delay}")


def get_status(
    service: ServiceClient,
    run: str,
    known: list[Record] | None = None,
    patience: float | None = None,
) -> RunStatus:
    """With the whole history, of which the `known` lines are not fetched again."""
    history = list(known or [])
    while True:
        status = service.call(
            made(calls.GetStatus, run=run, known=len(history)), RunStatus, patience
        )
        history += status.history
        if not status.more:
            return status.model_copy(update={"history": history})


def list_all(service: ServiceClient, kind: str) -> list[Any]:
    found: list[Any] = []
    while True:
        listing = service.call(made(calls.ListAll, kind=kind, skip=len(found)), calls.Listing)
        found += getattr(listing, kind)
        if not listing.more:
            return found


def raise_if_unfinished(info: RunInfo) -> None:
    if info.state == "failed":
        raise RunFailed(f"run {info.identifier}: {info.error}")
    if info.state == "stopped":
        raise RunStopped(f"run {info.identifier} was stopped after {info.round} rounds")


def metric_of(info: RunInfo, history: list[Record]) -> Metric:
    """Of training, the mean over the records of the latest epoch so far."""
    leg = info.leg or calls.FitSchedule(
        after_round=0, epochs=info.rounds, steps_per_epoch=1, steps_per_round=1
    )
    rounds = history[leg.after_round :]

    def place(number: int) -> tuple[int, int]:
        """The epoch and batch with which this many rounds end."""
        steps = leg.steps_into_epoch + number * leg.steps_per_round
        return divmod(max(0, min(steps, leg.epochs * leg.steps_per_epoch) - 1), leg.steps_per_epoch)

    epoch, batch = place(len(rounds))
    value, weighted, uncertainties, examples = None, [], [], 0
    for number in range(len(rounds), 0, -1):
        record = rounds[number - 1]
        if place(number)[0] != epoch or record.get(info.metric_key) is None:
            break
        weighted.append(record[info.metric_key] * record["examples"])
        uncertainties.append(record.get(f"{info.metric_key}_uncertainty", 0) * record["examples"])
        examples += record["examples"]
        value = record[info.metric_key] if len(weighted) == 1 else math.fsum(weighted) / examples
    uncertainty = math.hypot(*uncertainties) / max(1, examples)
    return Metric(
        info.metric,
        value,
        uncertainty,
        batch,
        epoch,
        leg.steps_per_epoch,
        leg.epochs,
        info.state,
        history,
    )


def headline(last: Record) -> str:
    keys = [key for key in (*figure_keys(last), "epsilon") if last.get(key) is not None]
    return ", ".join(f"{key}={last[key]:.4g}" for key in keys)


class _Watchdog:
    def __init__(self, status: RunStatus, timeout: float) -> None:
        self._timeout, self._last, self._moved_at = timeout, status, time.monotonic()

    def check(self, status: RunStatus) -> None:
        last, self._last, now = self._last, status, time.monotonic()
        name = status.run.identifier
        goes_on = f"It has not been stopped: attach({name!r}) can follow or stop it"
        if status.stalls > last.stalls:
            raise TimedOut(f"a worker gave up on a step of run {name} that did not end. {goes_on}")
        if status.queued or (status.pulse, status.run) != (last.pulse, last.run):
            self._moved_at = now
        elif now - self._moved_at > self._timeout + _HEARTBEAT_SECONDS:
            why = f" ({status.waiting})" if status.waiting else ""
            raise TimedOut(f"run {name} made no progress in {self._timeout:g} s{why}. {goes_on}")
