"""Errors whose text is meant for a person, and is shown without a traceback."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

_MACHINERY = {"fedq", "fedq_common", "fedq_worker", "torch", "importlib", "contextlib"}


class FedqError(Exception):
    """The base of fedq's errors."""


class InvalidInput(FedqError):
    """The job, a file it names or an option is wrong. Nothing has been trained or changed."""


class RunFailed(FedqError):
    """The run cannot go on. Its last commit is whole."""


class NotFound(InvalidInput):
    """The service has no such model, dataset, tensor, run or checkpoint."""


class NotAllowed(InvalidInput):
    """Only its submitter or an administrator may do this."""


class InUse(InvalidInput):
    """A run that has not ended stands in the way."""


class OverBudget(InvalidInput):
    """Nothing was charged. The text says how much is left, and holds nothing of the data."""


class RunStopped(RunFailed):
    """Somebody stopped the run. It can be resumed."""


class TimedOut(FedqError, TimeoutError):
    """Nothing moved for as long as the caller would wait. A run may still be going on."""


class Unreachable(TimedOut):
    """The broker or the service does not answer."""


def with_notes(error: BaseException) -> str:
    """Notes may quote a record, so they are shown only where the data is."""
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def user_error(what: str, error: Exception) -> InvalidInput:
    """One message, with the innermost line of the user's own code that led to the error."""
    place = users_line(error)
    return InvalidInput(f"{what}: {one_line(error)}" + (f" ({place})" if place else ""))


@contextmanager
def users_code(what: str) -> Iterator[None]:
    try:
        yield
    except FedqError:
        raise
    except SystemExit as error:
        raise InvalidInput(
            f"{what}: it tried to exit, as sys.exit and argparse do ({users_line(error)}); "
            'put script code under `if __name__ == "__main__":`'
        ) from None
    except Exception as error:
        raise user_error(what, error) from error


def users_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is neither fedq's nor torch's, if there is one."""
    start = error.__traceback__
    while start and _is_machinery(start.tb_frame.f_globals.get("__name__", "")):
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start or error.__traceback__))


def users_line(error: BaseException) -> str | None:
    """The innermost place in the traceback that is neither fedq's nor torch's."""
    places = [
        f"{frame.f_code.co_filename}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not _is_machinery(frame.f_globals.get("__name__", ""))
    ]
    return places[-1] if places else None


def _is_machinery(module: str) -> bool:
    return module.partition(".")[0] in _MACHINERY
