"""Redacting errors, which can quote a record or count a batch, before they leave a site."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog

from fedq_common.code import Unavailable
from fedq_common.errors import InvalidInput, users_traceback

log = structlog.get_logger()


class Refused(InvalidInput):
    """Its text depends on the task and the site's file, and on no record."""


@contextmanager
def keeping_errors_here(after_error: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except (Refused, Unavailable):
        raise
    except (Exception, SystemExit) as error:
        log.warning("a task failed on private data", error=users_traceback(error))
        after_error()
        raise Refused(
            "the task failed; the cause could reveal a record, so it is only in the worker's log"
        ) from None
