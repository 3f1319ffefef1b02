"""What Prometheus and an orchestrator's probes ask of any fedq process."""

from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from aiohttp import web
from prometheus_client import Metric, generate_latest

from fedq_common.concurrency import in_thread

_TEXT_FORMAT = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


class _Collected(NamedTuple):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def endpoints(
    collect: Callable[[], Awaitable[Iterable[Metric]]], why_unready: Callable[[], str | None]
) -> web.Application:
    """Figures are read off the process's state only when asked for, so none can go stale."""

    async def metrics(_request: web.Request) -> web.Response:
        text = await in_thread(generate_latest, _Collected(list(await collect())))
        return web.Response(body=text, headers=_TEXT_FORMAT)

    async def health(_request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readiness(_request: web.Request) -> web.Response:
        reason = why_unready()
        return web.Response(text=f"{reason or 'ready'}\n", status=503 if reason else 200)

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    app.router.add_get("/healthz", health)
    app.router.add_get("/readyz", readiness)
    return app
