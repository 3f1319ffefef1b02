"""Runs and workers as the command line prints them, for people and as JSON."""

import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedq._api.run import Record, headline
from fedq_coordinator.monitoring.status_source import last_scored
from fedq_protos.service import RunInfo, RunStatus, SiteInfo, WorkerInfo

# Wide enough that no cell is cut short for a program that reads the output.
_PIPE_WIDTH = 10_000


def run_as_json(info: RunInfo) -> dict[str, Any]:
    told = {"name", "kind", "owner", "state", "round", "rounds", "error", "model", "datasets"}
    times = {"created": info.created, "ended": info.ended}
    return {
        "id": info.identifier,
        **info.model_dump(include=told),
        **{key: at and datetime.fromtimestamp(at, UTC).isoformat() for key, at in times.items()},
    }


def status_as_json(status: RunStatus) -> dict[str, Any]:
    return run_as_json(status.run) | status.model_dump(
        include={"waiting", "checkpoints", "history"}
    )


def site_as_json(site: SiteInfo) -> dict[str, Any]:
    return {
        "site": site.name,
        **site.model_dump(include={"connected", "queued"}),
        "workers": [*map(_worker_as_json, site.workers)],
        "lost": [*map(_worker_as_json, site.lost)],
    }


def _worker_as_json(worker: WorkerInfo) -> dict[str, Any]:
    told = ("name", "device", "fedq", "torch", "tier")
    about = {key: getattr(worker.environment, key) for key in told}
    return {"id": worker.identifier, "busy": worker.busy, **about}


def print_runs(runs: list[RunInfo]) -> None:
    rows = (
        (r.identifier, r.name, r.kind, r.owner, r.state, _rounds(r), _local(r.created))
        for r in runs
    )
    print_table(["RUN", "NAME", "KIND", "OWNER", "STATE", "ROUND", "STARTED"], rows)


def print_status(status: RunStatus) -> None:
    info = status.run
    rows = {
        "run": info.identifier,
        "name": info.name,
        "owner": info.owner,
        "state": info.state,
        "round": _rounds(info),
        "latest": _latest(status),
        "waiting": status.waiting,
        "started": _local(info.created),
        "ended": _local(info.ended) if info.ended else None,
        "error": info.error,
    }
    print_table([], ((key, value) for key, value in rows.items() if value))


def _latest(status: RunStatus) -> str:
    """All from one round, but for the privacy that has been spent since."""
    scores = dict(last_scored(status.history))
    if not scores or scores.get("round") == status.history[-1].get("round"):
        return headline(scores)
    spent = headline({"epsilon": status.history[-1].get("epsilon")})
    said = f"{headline(scores | {'epsilon': None})} (round {scores['round']})"
    return f"{said}, {spent}" if spent else said


def print_round(record: Record) -> None:
    print(f"round {record['round']}: {headline(record)}", file=sys.stderr, flush=True)


def print_workers(sites: list[SiteInfo]) -> None:
    rows: list[tuple[str, ...]] = []
    for site in sites:
        rows += [_worker_row(site, each, "busy" if each.busy else "idle") for each in site.workers]
        if (silent := site.connected - len(site.workers)) > 0:
            rows.append((site.name, f"{silent} more", "not answering"))
        elif not site.workers:
            rows.append((site.name, "none"))
        rows += [_worker_row(site, each, "lost") for each in site.lost]
    print_table(["SITE", "WORKER", "STATE", "NAME", "DEVICE", "FEDQ", "TORCH", "TIER"], rows)


def _worker_row(site: SiteInfo, worker: WorkerInfo, state: str) -> tuple[str, ...]:
    its = worker.environment
    about = its.name or "-", its.device, its.fedq, its.torch, its.tier or ""
    return site.name, worker.identifier, state, *about


def _rounds(info: RunInfo) -> str:
    return f"{info.round}/{info.rounds}" if info.kind == "train" else ""


def _local(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment):%Y-%m-%d %H:%M}"


def print_table(headers: list[str], rows: Iterable[Iterable[str]]) -> None:
    table = Table(box=None, show_header=bool(headers), pad_edge=False)
    for header in headers or ["", ""]:
        table.add_column(header, overflow="fold", no_wrap=header in ("RUN", "WORKER"))
    for row in rows:
        table.add_row(*(Text(_printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as shown:
        console.print(table)
    print("\n".join(line.rstrip() for line in shown.get().splitlines()))


def _printable(text: str) -> str:
    """Names come from other users, and must not be able to drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
