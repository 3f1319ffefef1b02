"""The two live pages: everything at a glance, and one run."""

import asyncio
import math
from collections import Counter
from typing import NamedTuple

from aiohttp import web
from cachetools import LRUCache

from fedq_common.concurrency import in_thread
from fedq_coordinator.monitoring.monitor import Monitor
from fedq_coordinator.status.digest import Digest, digest_of
from fedq_coordinator.status.rendering import render
from fedq_coordinator.status.views import Holdup, holdup_of, site_views
from fedq_protos.service import RunInfo

_CARDS = 4
_RUNS_A_PAGE = 20
_FAILED_RUNS_SHOWN = 5
_REMEMBERED_DIGESTS = 64


class Card(NamedTuple):
    run: RunInfo
    digest: Digest
    holdup: Holdup | None


class Pages:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._digests: LRUCache[str, tuple[RunInfo, Digest]] = LRUCache(_REMEMBERED_DIGESTS)
        # However many are looking, they take only one of the threads that the runs need.
        self._one_thread = asyncio.Lock()

    async def overview(self, request: web.Request) -> web.Response:
        monitor, subject = self._monitor, self._monitor.source
        monitor.wants_worker_counts.set()
        monitor.wants_worker_list.set()
        runs = sorted(subject.runs(), key=lambda run: (run.state != "running", -run.created))
        last_page = max(1, math.ceil(len(runs) / _RUNS_A_PAGE))
        page = min(_page_number(request), last_page)
        listed = runs[(page - 1) * _RUNS_A_PAGE :][:_RUNS_A_PAGE]
        training = [run for run in runs if run.kind == "train"]
        featured = [run for run in training if run.state == "running"][:_CARDS] or training[:1]
        failed = sorted((r for r in runs if r.state == "failed"), key=lambda r: -(r.ended or 0))
        async with self._one_thread:
            return await self._respond(
                "overview.html",
                states=Counter(run.state for run in runs),
                rows=[(run, await subject.latest(run)) for run in listed],
                page=page,
                last_page=last_page,
                failed=[(run, await subject.error(run)) for run in failed[:_FAILED_RUNS_SHOWN]],
                cards=[await self._card(run) for run in featured],
                sites=site_views(monitor),
                incidents=monitor.incidents.newest_first({"", *(run.identifier for run in runs)}),
                names={run.identifier: run.name for run in runs},
            )

    async def run(self, request: web.Request) -> web.Response:
        subject, wanted = self._monitor.source, request.match_info["run"]
        if not (run := next((each for each in subject.runs() if each.identifier == wanted), None)):
            raise web.HTTPNotFound(text="there is no such run; it may have been deleted\n")
        incidents = self._monitor.incidents.newest_first({wanted})
        async with self._one_thread:
            return await self._respond(
                "run.html",
                card=await self._card(run),
                error=await subject.error(run) if run.state == "failed" else None,
                # The history has the clients that were left out, from before a restart too.
                retries=[(it, seen) for it, seen in incidents if it.run == wanted and it.is_retry],
            )

    async def _card(self, run: RunInfo) -> Card:
        as_of, digest = self._digests.get(run.identifier, (None, None))
        if digest is None or as_of != run:
            digest = await in_thread(digest_of, await self._monitor.source.history(run))
            self._digests[run.identifier] = run, digest
        return Card(run, digest, holdup_of(self._monitor, run.identifier))

    async def _respond(self, template: str, **context: object) -> web.Response:
        why_unready = self._monitor.source.why_unready()
        page = await in_thread(render, template, why_unready=why_unready, **context)
        return web.Response(body=page, content_type="text/html", charset="utf-8")


def _page_number(request: web.Request) -> int:
    try:
        return max(1, int(request.query.get("page", "1")))
    except ValueError:
        raise web.HTTPBadRequest(text="`page` must be a number\n") from None
