"""The status page's routes, and what keeps other sites in the same browser away from it."""

from contextlib import suppress
from functools import partial
from ipaddress import ip_address

from aiohttp import web
from aiohttp.typedefs import Handler

from fedq_common.concurrency import task_group
from fedq_coordinator.monitoring.monitor import Monitor
from fedq_coordinator.status.pages import Pages
from fedq_coordinator.status.rendering import LIVE_POLICY

_HEADERS = {
    "Content-Security-Policy": LIVE_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def status_app(monitor: Monitor, host: str) -> web.Application:
    pages = Pages(monitor)
    app = web.Application(middlewares=[_only_local_names] if _is_loopback(host) else [])
    app.router.add_get("/", pages.overview)
    app.router.add_get("/runs/{run}", pages.run)
    app.router.add_get("/compare", pages.compare)
    app.router.add_get("/end", partial(_tell_of_the_end, monitor))
    app.on_response_prepare.append(_add_headers)
    return app


async def _tell_of_the_end(monitor: Monitor, request: web.Request) -> web.WebSocketResponse:
    """Any site in the same browser may open a socket, so it says only that there is news."""
    if not (notice := monitor.end_notice):
        raise web.HTTPNotFound
    await (socket := web.WebSocketResponse()).prepare(request)

    async def tell() -> None:
        await notice.is_given.wait()
        with suppress(ConnectionError):
            await socket.send_str("")

    with notice.listening():
        async with task_group() as group:
            telling = group.create_task(tell())
            await socket.receive()  # The page sends nothing, and then closes it.
            telling.cancel()
    return socket


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"


@web.middleware
async def _only_local_names(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Or any site could read the page, by pointing a name of its own at 127.0.0.1."""
    try:
        is_local = _is_loopback(request.url.host or "")
    except ValueError:
        is_local = False
    if not is_local:
        raise web.HTTPForbidden(text="on loopback, this page answers only to localhost\n")
    return await handler(request)


async def _add_headers(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
