"""Making sure that a process ends once it has been told to."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# For a clean stop, which is only a courtesy: every process may be killed at any moment.
CLEAN_STOP_SECONDS = 20


@contextmanager
def forced_exit() -> Iterator[Callable[[float, int], None]]:
    """Yields a function of seconds and a status. The process then ends if still in the block."""
    timers: list[threading.Timer] = []

    def exit_now(seconds: float, status: int) -> None:
        print(f"Still not stopped after {seconds:g} s; ending now.", file=sys.stderr, flush=True)
        os._exit(status)

    def exit_after(seconds: float, status: int) -> None:
        timers.append(timer := threading.Timer(seconds, exit_now, (seconds, status)))
        timer.daemon = True
        timer.start()

    try:
        yield exit_after
    finally:
        for timer in timers:
            timer.cancel()
