"""The live pages: everything at a glance, one run, and several runs side by side."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from aiohttp import web
from cachetools import LRUCache

from fedq_common.concurrency import in_thread
from fedq_coordinator.monitoring.monitor import Monitor
from fedq_coordinator.monitoring.status_source import History, Round, last_scored
from fedq_coordinator.status.comparison import Compared, Comparison, compare
from fedq_coordinator.status.digest import Digest, digest_of
from fedq_coordinator.status.holders import holder_scores
from fedq_coordinator.status.rendering import render
from fedq_coordinator.status.settings import differing, summary
from fedq_coordinator.status.views import Holdup, holdup_of, site_views
from fedq_protos.service import RunInfo

Drawn = TypeVar("Drawn")

_RUNS_A_PAGE = 20
_FAILED_RUNS_SHOWN = 5
_MOST_COMPARED = 40
_REMEMBERED_DRAWINGS = 128
_REMEMBERED_RUNS = 10_000


class Card(NamedTuple):
    run: RunInfo
    digest: Digest
    holdup: Holdup | None


class Row(NamedTuple):
    run: RunInfo
    scores: Round
    last: Round


class Pages:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._drawings = LRUCache[tuple[object, str], tuple[RunInfo, Any]](_REMEMBERED_DRAWINGS)
        self._comparison: tuple[list[RunInfo], Comparison] | None = None
        # By identifier, the names of runs that were shown. Only these are known to be deleted.
        self._shown = LRUCache[str, str](_REMEMBERED_RUNS)
        # However many are looking, they take only one of the threads that the runs need.
        self._one_thread = asyncio.Lock()

    async def overview(self, request: web.Request) -> web.Response:
        monitor = self._monitor
        monitor.wants_worker_counts.set()
        monitor.wants_worker_list.set()
        async with self._one_thread:
            source, runs = monitor.source, self._runs()
            last_page = max(1, math.ceil(len(runs) / _RUNS_A_PAGE))
            page = min(_page_number(request), last_page)
            listed = runs[(page - 1) * _RUNS_A_PAGE :][:_RUNS_A_PAGE]
            training = [run for run in listed if run.kind == "train"]
            featured = [run for run in training if run.state == "running"] or training[:1]
            failed = sorted((r for r in runs if r.state == "failed"), key=lambda r: -(r.ended or 0))
            names = {run.identifier: run.name for run in runs}
            return await self._respond(
                "overview.html",
                states=Counter(run.state for run in runs),
                requests=source.waiting_requests(),
                rows=[await self._row(run) for run in listed],
                distinctions=await self._distinctions(training),
                page=page,
                last_page=last_page,
                failed=[(run, await source.record(run)) for run in failed[:_FAILED_RUNS_SHOWN]],
                cards=[await self._card(run) for run in featured],
                # `fedq run` is gone before anybody could open its run's own page.
                endings=[await source.record(run) for run in featured if run.ended],
                sites=site_views(monitor),
                incidents=monitor.incidents.newest_first({"", *names}),
                names=names,
            )

    async def run(self, request: web.Request) -> web.Response:
        wanted = request.match_info["run"]
        async with self._one_thread:
            runs = self._runs()
            if not (run := next((each for each in runs if each.identifier == wanted), None)):
                return await self._absent(wanted, home="../")
            self._shown[wanted] = run.name
            incidents = self._monitor.incidents.newest_first({wanted})
            namesakes = [each for each in runs if (each.name, each.kind) == (run.name, "train")]
            return await self._respond(
                "run.html",
                home="../",
                card=await self._card(run),
                record=await self._monitor.source.record(run),
                holders=await self._drawn(holder_scores, run),
                namesakes=namesakes[:_RUNS_A_PAGE] if run.kind == "train" else [],
                # The history has the clients that were left out.
                retries=[(it, seen) for it, seen in incidents if it.is_retry],
            )

    async def compare(self, request: web.Request) -> web.Response:
        wanted = dict.fromkeys(request.query.getall("run", []))
        if len(wanted) > _MOST_COMPARED:
            raise web.HTTPBadRequest(text=f"at most {_MOST_COMPARED} runs can be compared\n")
        async with self._one_thread:
            if not (source := self._monitor.source).knows_its_runs:
                return await self._absent("")
            found = [run for run in self._runs() if run.identifier in wanted]
            runs = sorted(found, key=lambda run: run.created)
            if not self._comparison or self._comparison[0] != runs:
                compared = [
                    Compared(
                        r.name or r.identifier, await source.record(r), await source.history(r)
                    )
                    for r in runs
                ]
                self._comparison = runs, await in_thread(compare, compared)
            missing = sorted(wanted.keys() - {run.identifier for run in runs})
            return await self._respond(
                "compare.html", comparison=self._comparison[1], missing=missing
            )

    def _runs(self) -> list[RunInfo]:
        """Those going on, and then the newest."""
        runs = self._monitor.source.runs() if self._monitor.source.knows_its_runs else []
        return sorted(runs, key=lambda run: (run.state != "running", -run.created))

    async def _absent(self, wanted: str, home: str = "./") -> web.Response:
        status = 404 if self._monitor.source.knows_its_runs else 503
        return await self._respond(
            "absent.html", status, home, identifier=wanted, name=self._shown.get(wanted)
        )

    async def _row(self, run: RunInfo) -> Row:
        self._shown[run.identifier] = run.name
        recent = await self._monitor.source.recent(run)
        return Row(run, last_scored(recent), recent[-1] if recent else {})

    async def _distinctions(self, runs: Sequence[RunInfo]) -> dict[str, str]:
        """By identifier, the settings that tell a run from the others of its name."""
        by_name = defaultdict[str, list[RunInfo]](list)
        for run in runs:
            by_name[run.name].append(run)
        told: dict[str, str] = {}
        for namesakes in (each for each in by_name.values() if len(each) > 1):
            records = [await self._monitor.source.record(run) for run in namesakes]
            known = [each for each in records if each and each.job]
            summaries = map(summary, await in_thread(differing, known))
            told |= zip((each.identifier for each in known), summaries, strict=True)
        return told

    async def _card(self, run: RunInfo) -> Card:
        return Card(run, await self._drawn(digest_of, run), holdup_of(self._monitor, run))

    async def _drawn(self, draw: Callable[[History], Drawn], run: RunInfo) -> Drawn:
        """Anew only once the run has changed."""
        key = draw, run.identifier
        if key not in self._drawings or self._drawings[key][0] != run:
            history = await self._monitor.source.history(run)
            self._drawings[key] = run, await in_thread(draw, history)
        drawn: Drawn = self._drawings[key][1]
        return drawn

    async def _respond(
        self, template: str, status: int = 200, home: str = "./", **context: object
    ) -> web.Response:
        source, notice = self._monitor.source, self._monitor.end_notice
        if notice:
            notice.page_served()
        page = await in_thread(
            render,
            template,
            home=home,
            why_unready=source.why_unready(),
            has_started=source.has_started,
            knows_its_runs=source.knows_its_runs,
            notice=notice,
            ending=source.ending,
            **context,
        )
        return web.Response(body=page, status=status, content_type="text/html", charset="utf-8")


def _page_number(request: web.Request) -> int:
    try:
        return max(1, int(request.query.get("page", "1")))
    except ValueError:
        raise web.HTTPBadRequest(text="`page` must be a number\n") from None
