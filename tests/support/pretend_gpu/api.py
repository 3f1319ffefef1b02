"""`torch.cuda` for fedq and its tests. Torch itself and other libraries still see no GPU."""

import itertools
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from fedq_worker.trainer.pytorch.streams import cuda_streams
from support.pretend_gpu import card as cards
from support.pretend_gpu.card import Card, Settings, memory_of, merge
from support.pretend_gpu.kernels import DEFAULT_GENERATOR, Generator, Graph, Kernels, RealGenerator
from support.pretend_gpu.placement import GPU, Placement

_numbers = itertools.count()


class Event:
    def __init__(self, clock):
        self.clock = dict(clock)

    def synchronize(self):
        cards.current().host_waits(self.clock)


class Stream:
    device = GPU

    def __init__(self, device=None, name=None):
        self.name = name or f"stream-{next(_numbers)}"

    def record_event(self):
        cards.current().require_alive()
        return Event(cards.current().now(self.name))

    def wait_event(self, event):
        merge(cards.current().now(self.name), event.clock)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Cuda:
    Stream, CUDAGraph, default_generators = Stream, Graph, (DEFAULT_GENERATOR,)

    def __init__(self, card):
        self._card = card

    def is_available(self):
        return bool(self.device_count()) and self._card.settings.fault != "old driver"

    def is_initialized(self):
        """The planner asks, and has no business with the GPU."""
        return False

    def device_count(self):
        """As NVML does, it counts a GPU whose driver is too old."""
        return len(self._card.settings.names)

    def _start(self):
        if not self.is_available():
            raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    def set_device(self, device):
        """From now on, this thread can compute there."""
        self._start()
        if not self._card.thread.modes:
            modes = self._card.thread.modes = ExitStack()
            modes.enter_context(Placement())
            modes.enter_context(Kernels())

    def get_device_name(self, device=0):
        self._start()
        return self._card.settings.names[getattr(device, "index", device)]

    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=self._card.settings.capacity)

    def current_stream(self, device=None):
        return Stream(name=self._card.stream)

    @contextmanager
    def stream(self, stream):
        before, self._card.thread.stream = self._card.stream, stream.name
        try:
            yield
        finally:
            self._card.thread.stream = before

    @contextmanager
    def graph(self, graph, stream, capture_error_mode):
        card = self._card
        card.host_waits()
        card.graph = graph
        try:
            with self.stream(stream):
                yield
        except Exception:
            card.has_broken_capture = True
            raise
        finally:
            card.graph = None

    def is_current_stream_capturing(self):
        return self._card.graph is not None

    def synchronize(self, device=None):
        self._card.host_waits()

    def set_sync_debug_mode(self, mode):
        self._card.forbids_waiting = mode == "error"

    def empty_cache(self):
        self._card.require_alive()

    def memory_allocated(self, device=None):
        return self._card.allocated

    memory_reserved = memory_allocated

    def mem_get_info(self, device=None):
        return self._card.settings.capacity - self._card.allocated, self._card.settings.capacity

    def memory_stats_as_nested_dict(self, device):
        books = {"all": {"current": self._card.allocated}}
        return {"allocated_bytes": books, "reserved_bytes": books}


class _ByCaller:
    def __init__(self, real, pretend):
        vars(self).update(_real=real, _pretend=pretend)

    def __getattr__(self, name):
        caller = sys._getframe(1).f_globals
        is_ours = "site-packages" not in (caller.get("__file__") or "site-packages")
        is_ours = is_ours or caller.get("__name__", "").startswith("fedq")
        return getattr(self._pretend if is_ours else self._real, name)


class _AnyGenerator(type):
    def __call__(cls, device="cpu"):
        return Generator() if torch.device(device).type == "cuda" else RealGenerator(device)

    def __instancecheck__(cls, value):
        return isinstance(value, RealGenerator)


class _Autocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu" if device_type == "cuda" else device_type, *args, **kwargs)


def _record_stream(tensor, stream):
    with torch._C.DisableTorchFunction():
        memory_of(tensor).kept_by.add(stream.name)


_real_grouping = torch._C._group_tensors_by_device_and_dtype


def _grouping(lists, with_indices):
    """Fused optimizers take their device from this."""
    groups = _real_grouping(lists, with_indices)
    return {(each[0][0][0].device, dtype): each for (_, dtype), each in groups.items()}


@contextmanager
def installed(settings, *, may_abort=False):
    import torch._dynamo  # Its tables of torch's own objects must hold the real ones.

    card = Card(Settings(**settings), may_abort=may_abort)
    replacements = [
        (torch, "cuda", _ByCaller(torch.cuda, Cuda(card))),
        (torch, "Generator", _AnyGenerator("Generator", (), {})),
        (torch, "autocast", _Autocast),
        (torch._C, "_cuda_clearCublasWorkspaces", card.workspaces.clear),
        (torch._C, "_group_tensors_by_device_and_dtype", _grouping),
        (torch.Tensor, "record_stream", _record_stream),
        (torch.nn.RNNBase, "flatten_parameters", lambda self: None),  # It would call cuDNN.
    ]
    with ExitStack() as undo:
        for holder, name, value in replacements:
            undo.enter_context(mock.patch.object(holder, name, value, create=True))
        cuda_streams.cache_clear()  # Streams and their events belong to one card.
        undo.callback(cuda_streams.cache_clear)
        cards.cards.append(card)
        undo.callback(cards.cards.remove, card)
        undo.callback(lambda: card.thread.modes and card.thread.modes.close())
        yield card
