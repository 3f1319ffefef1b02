"""The device's books: its memory, and which work is known to follow which.

Each stream has a vector clock. Two uses of one memory that no clock orders are a race.
"""

import os
import threading
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch

HOST = "host"

cards = []


def current():
    return cards[-1] if cards else None


@dataclass
class Settings:
    journal: str
    names: tuple = ("Pretend GPU",)
    capacity: int = 2**36
    # old driver, no kernels, wrong kernels, wrong replays, crashing replays, wrong lanes,
    # hanging replays
    fault: str | None = None


def merge(clock, other):
    for stream, time in other.items():
        if time > clock.get(stream, 0):
            clock[stream] = time


def storage_of(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def memory_of(tensor):
    """None for a tensor on the host."""
    return getattr(storage_of(tensor), "on_card", None)


class Memory:
    """Lives as long as one storage, and then goes back to the stream that allocated it."""

    def __init__(self, card, nbytes):
        self._card, self.nbytes, self.owner = card, nbytes, card.stream
        self.written, self.used, self.kept_by = {}, {}, set()
        card.allocated += nbytes

    def __del__(self):
        self._card.free(self)


class _Thread(threading.local):
    stream = "main"
    # Whether the call under way puts its results on the device. None in TorchScript.
    is_computing = None
    modes = None


class Card:
    def __init__(self, settings, *, may_abort):
        self.settings, self.may_abort, self.thread = settings, may_abort, _Thread()
        self.allocated = self.peak = 0
        self.error = None  # Once set, all further work raises it.
        self.graph = None  # The one being captured.
        self.forbids_waiting = self.has_broken_capture = False
        self.workspaces = {}
        self._clocks, self._freed = defaultdict(dict), defaultdict(dict)

    @property
    def stream(self):
        return self.thread.stream

    def note(self, kind, text):
        with Path(self.settings.journal).open("a") as journal:
            journal.write(f"{kind} {text}\n")

    def require_alive(self):
        if self.error:
            raise torch.AcceleratorError(self.error)

    def allocate(self, storage):
        if hasattr(storage, "on_card"):
            return
        if self.allocated + storage.nbytes() > self.settings.capacity:
            raise torch.OutOfMemoryError("CUDA out of memory")
        storage.on_card = Memory(self, storage.nbytes())
        self.peak = max(self.peak, self.allocated)

    def free(self, memory):
        self.allocated -= memory.nbytes
        if self.error and memory.kept_by and self.may_abort:
            os.abort()  # As torch's allocator does, by throwing in a destructor.
        # The allocator waits for the streams that kept it, and so for all that they have followed.
        awaited = {}
        for stream in memory.kept_by:
            merge(awaited, self._clocks[stream])
        unawaited = {s: time for s, time in memory.used.items() if time > awaited.get(s, 0)}
        merge(self._freed[memory.owner], unawaited)

    def launch(self, what, reads, writes):
        """One piece of work on the current stream."""
        stream = self.stream
        clock = self.now()
        clock[stream] = clock.get(stream, 0) + 1
        self._require_after(self._freed.pop(stream, {}), "reuse of freed memory")
        for memory in reads:
            self._require_after(memory.written, what)
            memory.used[stream] = clock[stream]
        for memory in writes:
            self._require_after(memory.used, what)
            memory.used[stream] = memory.written[stream] = clock[stream]

    def now(self, stream=None):
        """The stream's clock. Whatever the host has waited for precedes all later work."""
        merge(clock := self._clocks[stream or self.stream], self._clocks[HOST])
        return clock

    def _require_after(self, earlier, what, stream=None):
        clock = self._clocks[stream or self.stream]
        if others := [other for other, time in earlier.items() if time > clock.get(other, 0)]:
            self.note("misuse", f"{what} on {stream or self.stream} races with {others}")

    def require_arrived(self, storage):
        if copied := getattr(storage, "copied_at", None):
            self._require_after(copied, "a read of an unfinished copy", HOST)

    def host_waits(self, clock=None, *, is_hidden=False):
        """`is_hidden`: as part of an operator, which is what the sync debug mode reports."""
        self.require_alive()
        if self.graph:
            raise torch.AcceleratorError(
                "CUDA error: operation not permitted when stream is capturing"
            )
        if is_hidden and self.forbids_waiting:
            raise RuntimeError("called a synchronizing CUDA operation")
        for each in [clock] if clock is not None else list(self._clocks.values()):
            merge(self._clocks[HOST], each)

    def streams_under_way(self):
        """Those whose latest work the current one has not waited for."""
        seen = self.now()
        return [s for s, clock in self._clocks.items() if clock.get(s, 0) > seen.get(s, 0)]
