"""Log set-up, for entry points only: readable on a terminal, one JSON object a line elsewhere."""

import logging
import sys
import warnings

import structlog
from structlog.typing import EventDict, Processor

_CONTEXT_KEYS = ("run", "round", "task", "client")
_CLIENTS_SHOWN = 8


def configure_logs(level: str) -> None:
    renderer: list[Processor] = (
        [_without_blanks, structlog.dev.ConsoleRenderer()]
        if sys.stderr.isatty()
        else [_with_every_context_key, structlog.processors.JSONRenderer()]
    )
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            _with_few_clients,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            *renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        # Looked up for each line, because a progress bar replaces sys.stderr while it is shown.
        logger_factory=lambda *_: structlog.WriteLogger(sys.stderr),
    )
    # These narrate every lost connection with a traceback; the transport reports it in a line.
    for library in ("aiormq", "aio_pika"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    warnings.showwarning = lambda message, *_, **__: structlog.get_logger().warning(str(message))


def _with_few_clients(_logger: object, _method: str, event: EventDict) -> EventDict:
    """A task may have a thousand."""
    if isinstance(clients := event.get("client"), str) and clients.count(",") >= _CLIENTS_SHOWN:
        *shown, others = clients.split(",", _CLIENTS_SHOWN)
        event["client"] = f"{','.join(shown)} and {others.count(',') + 1} more"
    return event


def _with_every_context_key(_logger: object, _method: str, event: EventDict) -> EventDict:
    return dict.fromkeys(_CONTEXT_KEYS) | dict(event)


def _without_blanks(_logger: object, _method: str, event: EventDict) -> EventDict:
    return {key: value for key, value in event.items() if value is not None}
