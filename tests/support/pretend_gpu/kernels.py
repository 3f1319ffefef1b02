"""Operators as the device runs them, those of a backward pass included, and graphs of them."""

import os
import signal
import threading
import weakref
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from support.pretend_gpu import card as cards
from support.pretend_gpu.card import Memory, memory_of, storage_of
from support.pretend_gpu.placement import tensors_in

_WAITING = {"_local_scalar_dense", "nonzero", "equal", "allclose", "masked_select", "_unique2"}
_NOT_DETERMINISTIC = {"_adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward"}
_USING_CUBLAS = {"mm", "addmm", "bmm"}
_FLAWED = torch.ops.aten.convolution_backward.default

RealGenerator = torch.Generator


class Generator:
    """Its state is an object of its own, which graphs and other generators may share."""

    def __init__(self, state=None):
        self.state = state or RealGenerator()

    def manual_seed(self, seed):
        self.state.manual_seed(seed)

    def graphsafe_get_state(self):
        return Generator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state


DEFAULT_GENERATOR = Generator()


@contextmanager
def _drawing_from(state):
    host = torch.default_generator
    before = host.get_state()
    host.set_state(state.get_state())
    try:
        yield
    finally:
        state.set_state(host.get_state())
        host.set_state(before)


@cache
def _facts(operator):
    """Its name, whether it draws, and the places and names of the arguments that it writes to."""
    formal = enumerate(operator._schema.arguments)
    written = [(i, each.name) for i, each in formal if each.alias_info and each.alias_info.is_write]
    return operator._opname, torch.Tag.nondeterministic_seeded in operator.tags, written


class Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        card, kwargs = cards.current(), kwargs or {}
        if card is None or operator.is_view or operator.namespace != "aten":
            return operator(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            given = tensors_in([args, kwargs])
            if not card.thread.is_computing and not any(map(memory_of, given)):
                return operator(*args, **kwargs)
            return _run(card, operator, args, kwargs, given)


def _run(card, operator, args, kwargs, given):
    name, draws, written = _facts(operator)
    _refuse_as_cuda_would(card, name, given)
    if card.has_broken_capture:
        card.note("misuse", "work after a broken capture, which leaves torch's state unsound")
    try:
        with _drawing_from(DEFAULT_GENERATOR.state) if draws else nullcontext():
            result = operator(*args, **kwargs)
    except IndexError:
        card.error = "CUDA error: device-side assert triggered"
        card.require_alive()
    if operator is _FLAWED and card.settings.fault == "wrong kernels":
        result[1].mul_(0.95)
    old = {storage_of(each) for each in given}
    fresh = [storage for each in tensors_in(result) if (storage := storage_of(each)) not in old]
    for storage in () if card.thread.is_computing is False else fresh:
        card.allocate(storage)
    changed = tensors_in([args[i] if i < len(args) else kwargs.get(key) for i, key in written])
    writes = [memory for each in changed + tensors_in(result) if (memory := memory_of(each))]
    if name in _USING_CUBLAS:
        writes.append(card.workspaces.setdefault(card.stream, Memory(card, 0)))
    reads = [memory for each in given if (memory := memory_of(each))]
    if card.graph:
        card.graph.add(operator, args, kwargs, result, fresh, reads, writes)
    else:
        card.launch(name, reads, writes)
    return result


def _refuse_as_cuda_would(card, name, given):
    card.require_alive()
    if card.settings.fault == "no kernels":
        raise torch.AcceleratorError(
            "CUDA error: no kernel image is available for execution on the device\nSearch for ..."
        )
    if name in _WAITING and memory_of(given[0]):
        card.host_waits(card.now(), is_hidden=True)
    insists = not torch.is_deterministic_algorithms_warn_only_enabled()
    if name in _NOT_DETERMINISTIC and torch.are_deterministic_algorithms_enabled() and insists:
        raise RuntimeError(f"{name}_cuda does not have a deterministic implementation, but ...")
    overrides = getattr(torch.backends, "python_native", None)
    if name == "bmm" and given[0].shape[2] == 1 and overrides and overrides.triton.enabled:
        raise RuntimeError("Failed to find C compiler")


class _Address:
    """Memory from outside a graph, which the graph does not keep alive."""

    def __init__(self, tensor):
        self._storage, self._dtype = weakref.ref(storage_of(tensor)), tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def read(self):
        if (storage := self._storage()) is None:
            cards.current().note("misuse", "a graph reads freed memory")
            return torch.zeros(self._layout[1], dtype=self._dtype)
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


def _mapped(change, kind, value):
    if isinstance(value, list | tuple):
        return [_mapped(change, kind, each) for each in value]
    if isinstance(value, dict):
        return {key: _mapped(change, kind, each) for key, each in value.items()}
    return change(value) if isinstance(value, kind) else value


class Graph:
    def __init__(self):
        self._calls, self._own = [], set()
        self._reads, self._writes, self._workspaces = weakref.WeakSet(), weakref.WeakSet(), []
        self._state = None

    def add(self, operator, args, kwargs, result, fresh, reads, writes):
        def kept(tensor):
            if not memory_of(tensor):
                return tensor.clone()  # A value from the host is part of the kernel's launch.
            return tensor.detach() if storage_of(tensor) in self._own else _Address(tensor)

        self._state = DEFAULT_GENERATOR.state
        self._own.update(fresh)
        self._reads.update(reads)
        self._writes.update(writes)
        self._workspaces += [each for each in writes if not each.nbytes]
        outputs = [
            each.detach() if storage_of(each) in fresh else None for each in tensors_in(result)
        ]
        self._calls.append((operator, _mapped(kept, Tensor, [args, kwargs]), outputs))

    def replay(self):
        card = cards.current()
        card.require_alive()
        beside = [each for each in card.streams_under_way() if each not in ("main", card.stream)]
        card.note("replay", f"{os.getpid()}.{card.stream}")
        card.launch("a replay", self._reads, self._writes)
        with (
            torch._C.DisableTorchFunction(),
            _disable_current_modes(),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            _drawing_from(self._state),
        ):
            self._replay_calls(card, _is_flawed(card, beside))

    def _replay_calls(self, card, is_flawed):
        for operator, call, outputs in self._calls:
            args, kwargs = _mapped(_Address.read, _Address, call)
            try:
                # Torch's CPU kernel for an LSTM keeps its workspace only with gradients on.
                with torch.set_grad_enabled("rnn" in operator._opname):
                    result = operator(*args, **kwargs)
            except IndexError:
                card.error = "CUDA error: device-side assert triggered"
                return
            for old, new in zip(outputs, tensors_in(result), strict=False):
                if old is not None:
                    old.copy_(new * (1 + 1e-6) if is_flawed and operator is _FLAWED else new)


def _is_flawed(card, beside):
    """Too slightly for any check but one of every bit."""
    fault = card.settings.fault
    if fault == "crashing replays":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hanging replays":
        threading.Event().wait()
    return fault == "wrong replays" or (fault == "wrong lanes" and len(beside) > 1)
