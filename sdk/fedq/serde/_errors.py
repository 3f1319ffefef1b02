"""The one error of every reader."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from fedq_common.errors import FedqError, one_line

# Not structlog, which prints to standard output in a program that has not set it up.
_log = logging.getLogger("fedq.serde")
_log.addHandler(logging.NullHandler())


class TorchDeserializationException(FedqError):
    """The input is unreadable or refused (see `__cause__`), or of the wrong type (no cause)."""


class Refused(Exception):
    """A reader's own verdict on its input, in words that need no error type before them."""


def logged_failure(text: str) -> TorchDeserializationException:
    _log.error(text)
    return TorchDeserializationException(text)


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Catches everything, since torch, pickle and numpy raise any type at all on damaged input."""
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, Refused) else one_line(error)
        raise logged_failure(f"cannot read {what}: {reason}") from error
