"""A coordinator's endpoints. docs/monitoring.md lists the metrics."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import get_args

from aiohttp import web
from prometheus_client import Metric

from fedq_common.monitoring.endpoints import endpoints
from fedq_common.monitoring.families import counter, gauge, privacy_budgets, summary
from fedq_coordinator.monitoring.monitor import Monitor
from fedq_coordinator.monitoring.status_source import StatusSource
from fedq_protos.names import POOL
from fedq_protos.service import RunState

# The metrics of workers that the same command has started.
WorkerMetrics = Callable[[], Iterable[Metric]]

_DIRECTION_AND_CONTENT = {
    "bytes_up": ("up", "model"),
    "bytes_state_up": ("up", "state"),
    "bytes_down": ("down", "model"),
    "bytes_state_down": ("down", "state"),
    "bytes_data": ("down", "data"),
}


def metrics_app(monitor: Monitor, of_workers: WorkerMetrics) -> web.Application:
    async def collect() -> list[Metric]:
        of_runs = await _of_runs(monitor.source)
        return [*_of_sites(monitor), *_of_rounds(monitor), *of_runs, *of_workers()]

    async def backlog(request: web.Request) -> web.Response:
        if (its := monitor.backlogs().get(request.match_info["site"])) is None:
            raise web.HTTPNotFound(text="this coordinator has no such site\n")
        if not monitor.source.has_started:  # Zeros would take the workers from resuming runs.
            raise web.HTTPServiceUnavailable(text=f"{monitor.source.why_unready()}\n")
        return web.json_response(its._asdict() | {"tasks": sum(its)})

    app = endpoints(collect, lambda: monitor.source.why_unready())
    app.router.add_get("/backlog/{site}", backlog)
    return app


def _of_sites(monitor: Monitor) -> Iterator[Metric]:
    tasks = {
        (site, state): count
        for site, backlog in monitor.backlogs().items()
        for state, count in backlog._asdict().items()
    }
    workers = {(site,): count for site, count in monitor.workers().items()}
    yield gauge("fedq_backlog_tasks", "Open tasks, waiting or running.", "site state", tasks)
    yield gauge(
        "fedq_site_workers",
        "Live workers, as the broker counts them. Absent while it is away.",
        "site",
        workers,
    )
    yield counter(
        "fedq_task_retries",
        "Tasks issued again: after a trainer's crash, after a worker's refusal, because they "
        "seemed lost, or redelivered because their worker left.",
        "site cause",
        monitor.retries,
    )
    yield counter(
        "fedq_refused_updates",
        "Clients left out of a round: the task failed, or the update was invalid or late.",
        "site cause",
        monitor.refusals,
    )


def _of_rounds(monitor: Monitor) -> Iterator[Metric]:
    phases = {(phase,): timing for phase, timing in monitor.phases.items()}
    moved = {labels: monitor.bytes[key] for key, labels in _DIRECTION_AND_CONTENT.items()}
    yield counter("fedq_rounds", "Committed rounds.", "", {(): monitor.rounds})
    yield summary(
        "fedq_round_phase_seconds",
        "Time in each phase of a round: train (until the updates are checked), merge, commit, "
        "and evaluate, which overlaps the next round's train.",
        "phase",
        phases,
    )
    yield counter(
        "fedq_transferred_bytes",
        "Models, state and data, up from workers and down to them, as in history.jsonl.",
        "direction content",
        moved,
    )


async def _of_runs(subject: StatusSource) -> list[Metric]:
    runs = subject.runs()
    states = Counter(run.state for run in runs)
    # Only these have series of their own, so that ended runs do not pile up.
    training = {
        (run.identifier, run.name): run
        for run in runs
        if run.state == "running" and run.kind == "train"
    }
    done = {labels: run.round for labels, run in training.items()}
    planned = {labels: run.rounds for labels, run in training.items()}
    spent = {
        labels: last.get("epsilon")
        for labels, run in training.items()
        for last in (await subject.recent(run))[-1:]
    }
    return [
        gauge(
            "fedq_runs",
            "Runs that are running, finished, failed or stopped.",
            "state",
            {(s,): states[s] for s in get_args(RunState)},
        ),
        gauge("fedq_run_rounds_done", "A run's evaluated rounds.", "run name", done),
        gauge("fedq_run_rounds_planned", "The rounds that a run is to have.", "run name", planned),
        gauge("fedq_run_epsilon", "What a private run has spent so far.", "run name", spent),
        *privacy_budgets({(POOL, *upload): its for upload, its in subject.balances().items()}),
    ]
