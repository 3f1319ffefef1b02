"""An HTTP server on the caller's event loop."""

import logging
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from fedq_common.concurrency import in_thread
from fedq_common.errors import InvalidInput, users_traceback
from fedq_common.monitoring.address import Address

log = structlog.get_logger()

_SHUTDOWN_SECONDS = 1


@asynccontextmanager
async def listening(app: web.Application, address: Address, what: str) -> AsyncIterator[None]:
    # It would print a traceback, outside our log's format, for each malformed request.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
    app.middlewares.append(_logging_errors)
    with await in_thread(_bind, address, what) as listener:
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            bound = Address(address.host, listener.getsockname()[1])
            # A port that we picked must show at a terminal's default level too.
            say = log.info if bound.port == address.port else log.warning
            say(f"serving {what}", url=f"http://{bound}")
            yield
        finally:
            await runner.cleanup()


def _bind(address: Address, what: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        if address.is_default:
            return _bind(Address(address.host, 0), what)
        # The error's own text repeats the address. A resolver's numbers are negative.
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "No such host"
        raise InvalidInput(
            f"cannot serve {what} at {address}: {cause}. Choose another address, "
            "or port 0 for any that is free"
        ) from None


@web.middleware
async def _logging_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException:
        raise
    except Exception as error:
        log.error("a request raised", path=request.path, traceback=users_traceback(error))
        raise web.HTTPInternalServerError from error
