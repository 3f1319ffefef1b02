"""An event loop whose every step follows from a seed."""

import asyncio
import itertools
import os
import secrets
import selectors
import time
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from unittest.mock import patch

import obstore

# The simulated process to which the running code belongs.
process = ContextVar("process", default=SimpleNamespace(is_dead=False))  # noqa: B039


class _Selector(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for another"
        self.now += timeout
        return []


class _Task(asyncio.Task):
    """asyncio keeps tasks in sets, whose order would otherwise follow their addresses."""

    def __init__(self, work, *, loop, **options):
        self._number = next(loop.numbers)
        super().__init__(work, loop=loop, **options)

    def __hash__(self):
        return self._number


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, random):
        self._clock, self._random, self.numbers = _Selector(), random, itertools.count()
        super().__init__(self._clock)
        self._clock_resolution = 1e-6
        self.set_task_factory(lambda loop, work, **options: _Task(work, loop=loop, **options))

    def time(self):
        return self._clock.now

    def run_in_executor(self, executor, function, *arguments):
        """Each takes a moment, so that a kill can fall between any two. The dead do nothing."""
        done, owner = self.create_future(), process.get()

        def call():
            try:
                if owner.is_dead:
                    raise ProcessLookupError
                done.set_result(function(*arguments))
            except Exception as error:
                done.set_exception(error)

        self.call_later(self._random.uniform(0, 0.02), lambda: done.cancelled() or call())
        return done


def _at_once(function):
    async def call(*arguments, **options):
        return function(*arguments, **options)

    return call


def _listing(*arguments, real=obstore.list, **options):
    collect = real(*arguments, **options).collect
    return SimpleNamespace(collect=collect, collect_async=_at_once(collect))


@contextmanager
def virtual_time(random):
    """Yields a function that runs a coroutine."""
    loop = VirtualLoop(random)
    replacements = [
        (time, "monotonic", loop.time),
        (time, "perf_counter", loop.time),
        (secrets, "token_hex", lambda size: random.randbytes(size).hex()),
        (os, "fsync", lambda descriptor: None),
        (obstore, "list", _listing),
        # Their threads would answer in real time.
        *(
            (obstore, f"{name}_async", _at_once(getattr(obstore, name)))
            for name in ("put", "head", "get_range", "delete")
        ),
    ]
    with ExitStack() as undo:
        for replacement in replacements:
            undo.enter_context(patch.object(*replacement))
        yield undo.enter_context(asyncio.Runner(loop_factory=lambda: loop)).run
