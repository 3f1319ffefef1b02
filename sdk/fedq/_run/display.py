"""What a person sees of a run: a progress bar on a terminal, and a summary at the end."""

import asyncio
import sys
from pathlib import Path
from typing import NoReturn

from rich.console import Console, Group
from rich.filesize import decimal
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.engine import Engine
from fedq_coordinator.monitoring.status_source import RECENT_ROUNDS, figure_keys, last_scored
from fedq_coordinator.rounds import early_stopping
from fedq_coordinator.state import outputs
from fedq_coordinator.state.plan import MISSING_SITES, Record
from fedq_coordinator.state.store import StoredRun
from fedq_coordinator.status.figures import figure

_REFRESH_SECONDS = 0.2
_HEADLINE_FIGURES = 4
_CLASSES_SHOWN = 4


class Display:
    def __init__(self, rounds: int) -> None:
        self.engine: Engine | None = None
        self.dispatcher: Dispatcher | None = None
        self._rounds = rounds

    async def show(self) -> NoReturn:
        bar = Progress(
            TextColumn("round {task.fields[round]}/{task.total}"),
            BarColumn(bar_width=20),
            TextColumn("{task.description}"),
            TimeRemainingColumn(compact=True),
            TextColumn("left"),
            speed_estimate_period=24 * 3600,
        )
        line, started = bar.add_task("", total=self._rounds, round=1), False
        console = Console(stderr=True, force_terminal=sys.stderr.isatty(), soft_wrap=True)
        with Live(console=console, auto_refresh=False, transient=True) as live:
            while True:
                if self.engine:
                    run = self.engine.run
                    if not started:  # Rounds from before a resume say nothing of the speed.
                        bar.reset(line, completed=run.head.round, round=run.head.round)
                        started = True
                    bar.update(
                        line,
                        completed=self.engine.rounds_done,
                        round=min(run.head.round + 1, self._rounds),
                        description=_headline(run.history[: run.evaluated]),
                    )
                awaited = self._awaited()
                live.update(Group(bar, Text(awaited, "yellow")) if awaited else bar, refresh=True)
                await asyncio.sleep(_REFRESH_SECONDS)

    def _awaited(self) -> str | None:
        return self.dispatcher.progress.obstacle() if self.dispatcher else "starting up"


def _headline(history: list[Record]) -> str:
    last = {**last_scored(history[-RECENT_ROUNDS:]), **history[-1]} if history else {}
    scores = {
        key.partition("_")[2]: key
        for key in sorted(figure_keys(last), key=lambda k: k.startswith("test"))
    }
    scores |= {key.partition("_")[2]: key for key in ("train_loss",) if key in last}
    shown = [*list(scores.items())[:_HEADLINE_FIGURES], ("epsilon", "epsilon")]
    return "  ".join(
        f"{name} {figure(last, key)}" for name, key in shown if last.get(key) is not None
    )


def _by_site(record: Record) -> dict[str, Record]:
    sites = record.get("sites")
    return (
        {k: v for k, v in sites.items() if isinstance(v, dict)} if isinstance(sites, dict) else {}
    )


def summary(run: StoredRun, out: Path) -> str:
    def total(*keys: str) -> float:
        values = (record.get(key) for record in run.history for key in keys)
        return sum(value for value in values if isinstance(value, int | float))

    job, last = run.plan.job, run.history[-1]
    rows = {key.replace("_", " "): figure(last, key) for key in figure_keys(last)}
    for key in (key for key in last if key.endswith("_confusion")):
        is_small = isinstance(matrix := last[key], list) and len(matrix) <= _CLASSES_SHOWN
        rows[key.replace("_", " ")] = str(matrix) if is_small else "see the history"
    for site, scores in _by_site(last).items():
        figures = (f"{key.replace('_', ' ')} {figure(scores, key)}" for key in figure_keys(scores))
        rows[f"site {site}"] = ", ".join(figures)
    if privacy := run.plan.privacy:
        epsilon = figure(last, "epsilon")
        rows["privacy"] = f"epsilon {epsilon} at delta {privacy.delta:.3g}, for each {job.protects}"
    up = total("bytes_up", "bytes_state_up")
    down = total("bytes_down", "bytes_state_down", "bytes_data")
    if "bytes_up" in last:
        rows["traffic"] = f"{decimal(int(up))} up, {decimal(int(down))} down"
    if incomplete := sum("left_out" in record for record in run.history):
        rows["left out"] = f"some clients in {incomplete} of the rounds; the history says why"
    if isinstance(missing := last.get(MISSING_SITES), list):
        rows["not scored"] = f"site {', '.join(map(str, missing))}, so the scores lack its rows"
    rows["model"] = str(out / outputs.MODEL)
    if best := early_stopping.best_round(job, run.history):
        rows["best model"] = f"{out / outputs.BEST} (round {best}, by {job.best_metric})"
    if (out / outputs.LAYOUT).exists():
        rows["layout"] = f"{out / outputs.LAYOUT} (the order of the model's inputs and classes)"
    rows["history"] = str(out / outputs.HISTORY)
    ending = "Stopped early after round" if run.head.round < job.rounds else "Finished round"
    title = f"{ending} {run.head.round} of {job.rounds} in {total('seconds'):.1f} s."
    width = max(map(len, rows))
    return "\n".join([title, *(f"  {name:{width}}  {value}" for name, value in rows.items())])
