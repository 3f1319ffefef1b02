"""All that a model holds, at any depth, so that a change to it can be seen and undone.

A state dict leaves out much that `forward` may change: counters, caches, hidden states, lists.
"""

import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from inspect import getmembers
from operator import is_
from types import (
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

MISSING = object()

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_NOT_MODELS = sys.stdlib_module_names - {"__main__"} | {"fedq_common", "structlog"}


class Change(NamedTuple):
    name: str
    before: object
    after: object


class _Container(NamedTuple):
    name: str
    live: Any  # a dict, list, set or deque
    saved: Any

    def is_unchanged(self) -> bool:
        live, saved = self.live, self.saved
        if isinstance(saved, dict):
            return live.keys() == saved.keys() and all(map(is_, live.values(), saved.values()))
        return len(live) == len(saved) and all(map(is_, live, saved))

    def changes(self) -> Iterator[Change]:
        if self.is_unchanged():
            return
        if not isinstance(self.saved, dict):
            yield Change(self.name, self.saved, self.live)
            return
        for key in self.saved | dict(self.live):
            before, after = self.saved.get(key, MISSING), self.live.get(key, MISSING)
            if not _is_same(before, after):
                yield Change(_joined(self.name, key), before, after)

    def restore(self) -> None:
        if not self.is_unchanged():
            self.live.clear()
            (self.live.update if isinstance(self.live, dict | set) else self.live.extend)(
                self.saved
            )


class HeldTensor(NamedTuple):
    name: str
    live: Tensor
    # Its memory as it was, which `live.data = ...` or `resize_` would otherwise let go of.
    memory: Tensor
    address: int
    requires_grad: bool
    hooks: dict[int, Any]

    @classmethod
    def of(cls, name: str, live: Tensor) -> "HeldTensor":
        hooks = dict(live._backward_hooks or {})
        return cls(name, live, live.detach(), _address(live), live.requires_grad, hooks)

    def has_moved(self) -> bool:
        return _address(self.live) != self.address or self.live.shape != self.memory.shape

    def restore(self) -> None:
        live = self.live
        if self.has_moved():
            live.data = self.memory
        if live.requires_grad != self.requires_grad and live.is_leaf:
            live.requires_grad_(self.requires_grad)
        if live._backward_hooks is not None and live._backward_hooks != self.hooks:
            live._backward_hooks.clear()
            live._backward_hooks.update(self.hooks)


class _Slot(NamedTuple):
    """An attribute that is in no dict: in `__slots__`, in a closure or in TorchScript."""

    name: str
    owner: object
    key: str
    saved: object

    def changes(self) -> Iterator[Change]:
        if not _is_same(self.saved, now := getattr(self.owner, self.key, MISSING)):
            yield Change(self.name, self.saved, now)

    def restore(self) -> None:
        for _ in self.changes():
            if self.saved is MISSING:
                delattr(self.owner, self.key)
            else:
                setattr(self.owner, self.key, self.saved)


class _Value(NamedTuple):
    """Something that changes in place: a tensor, an array or a random generator."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    saved: Any

    def is_unchanged(self) -> bool:
        now = self.read()
        if isinstance(now, Tensor):
            return _bytes_of(now).equal(_bytes_of(self.saved.to(now.device)))
        return pickle.dumps(now) == pickle.dumps(self.saved)


def _value_of(name: str, held: object) -> _Value | None:
    read: Callable[[], Any]
    write: Callable[[Any], object]
    if isinstance(held, np.ndarray) and held.flags.writeable:
        read, write = held.copy, partial(np.copyto, held)
    elif isinstance(held, np.random.Generator):
        read = partial(getattr, held.bit_generator, "state")
        write = partial(setattr, held.bit_generator, "state")
    elif isinstance(held, torch.Generator | np.random.RandomState):
        read, write = held.get_state, held.set_state
    elif type(held) is random.Random:
        read, write = held.getstate, held.setstate
    else:
        return None
    return _Value(name, read, write, read())


class Snapshot:
    """Of attributes, of the containers and objects in them, and of tensors' places and values."""

    def __init__(
        self,
        roots: Mapping[str, object],
        *,
        without_values: Iterable[Tensor] | None = (),
        values_on: str | None = None,
    ) -> None:
        """No copy is made of the tensors in `without_values`, or with None of any tensor."""
        self.tensors: list[HeldTensor] = []
        self._containers: list[_Container] = []
        self._empties: list[_Container] = []  # Most of them: a module has a dozen for hooks.
        self._slots: list[_Slot] = []
        self._values: list[_Value] = []
        # By name. What has been taken from these cannot be put back.
        self.iterators: list[str] = []
        seen: dict[int, object] = {}  # Kept alive, or a later object could get the same id.
        for name, root in roots.items():
            self._visit(name, root, seen)
        # Other tensors over the memory of those in `without_values`.
        self.views: dict[str, Tensor] = {}
        if without_values is not None:
            given = set(without_values)
            left_out = set(map(_memory_id, given))
            self.views = {
                each.name: each.live
                for each in self.tensors
                if each.live not in given and _memory_id(each.live) in left_out
            }
            for held in (each for each in self.tensors if _memory_id(each.live) not in left_out):
                memory = _without_repeats(held.memory)
                saved = memory.to(values_on or memory.device, copy=True)
                self._values.append(_Value(held.name, memory.detach, memory.copy_, saved))

    def _visit(self, name: str, value: Any, seen: dict[int, object]) -> None:
        if type(value) in _PLAIN or id(value) in seen:
            return
        seen[id(value)] = value
        if isinstance(value, Tensor):
            if not nn.parameter.is_lazy(value):
                self.tensors.append(HeldTensor.of(name, value))
                self._visit(name, vars(value), seen)
            return
        if isinstance(value, Iterator):
            self.iterators.append(name)
        if changing := _value_of(name, value):
            self._values.append(changing)
            return
        if isinstance(value, dict | list | set | deque):
            saved = dict(value) if isinstance(value, dict) else list(value)
            (self._containers if saved else self._empties).append(_Container(name, value, saved))
        for key, item in _items(value):
            self._visit(_joined(name, key), item, seen)
        for label, owner, key in _slots(value):
            slot = _Slot(_joined(name, label), owner, key, getattr(owner, key, MISSING))
            self._slots.append(slot)
            self._visit(slot.name, slot.saved, seen)

    def changes(self) -> Iterator[Change]:
        """What has been put in another's place. A tensor that was only written to is not one."""
        for container in self._possibly_changed():
            yield from container.changes()
        for slot in self._slots:
            yield from slot.changes()
        for held in self.tensors:
            if held.has_moved():
                yield Change(held.name, held.memory, held.live)

    def written(self) -> Iterator[str]:
        """The names of the values that it has copied, and that have changed in place."""
        return (each.name for each in self._values if not each.is_unchanged())

    @torch.no_grad()
    def restore(self, *, but: Collection[object] = ()) -> None:
        """`but` lists containers and tensors to leave as they are now."""
        kept = set(map(id, but))
        for container in self._possibly_changed():
            if id(container.live) not in kept:
                container.restore()
        for slot in self._slots:
            slot.restore()
        for held in self.tensors:
            if id(held.live) not in kept:
                held.restore()
        for value in self._values:
            value.write(value.saved)

    def places_of(self, tensors: Iterable[Tensor]) -> list[tuple[Any, Any, Tensor]]:
        """Each dict or list that held one of these, with its key there and the tensor."""
        wanted = set(map(id, tensors))
        return [
            (each.live, key, item)
            for each in self._containers
            if isinstance(each.live, dict | list)
            for key, item in _items(each.saved)
            if id(item) in wanted
        ]

    def _possibly_changed(self) -> list[_Container]:
        return self._containers + [each for each in self._empties if each.live]


def _is_same(before: Any, after: Any) -> bool:
    if before is after or type(before) is not type(after):
        return before is after
    if isinstance(after, list | tuple):  # TorchScript gives a new one each time that it is read.
        return len(before) == len(after) and all(map(_is_same, before, after))
    return type(after) in _PLAIN and bool(before == after)


def _is_searched(module: str | None) -> bool:
    return (module or "builtins").partition(".")[0] not in _NOT_MODELS


def _items(value: Any) -> Iterable[tuple[object, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple | set | deque):
        return enumerate(value)
    if isinstance(value, partial):
        return [("args", value.args), ("keywords", value.keywords), ("", value.func)]
    if isinstance(value, MethodType):
        return [("__self__", value.__self__)]
    if isinstance(value, torch.jit.ScriptModule):
        return value.named_children()
    is_searched = _is_searched(type(value).__module__)
    is_searched |= isinstance(value, nn.Module | SimpleNamespace)
    return [("", vars(value))] if is_searched and hasattr(value, "__dict__") else []


def _slots(value: Any) -> Iterator[tuple[str, object, str]]:
    """A label, an object and the name of its attribute."""
    if isinstance(value, FunctionType) and _is_searched(value.__module__):
        cells: tuple[CellType, ...] = value.__closure__ or ()
        for label, cell in zip(value.__code__.co_freevars, cells, strict=True):
            with suppress(ValueError):  # The cell is empty.
                if not isinstance(cell.cell_contents, type | ModuleType):
                    yield label, cell, "cell_contents"
    elif isinstance(value, torch.jit.ScriptModule):
        for key, held in torch._C._jit_debug_module_iterators(value._c)["named_attributes"]:  # type: ignore[attr-defined]
            if not isinstance(held, torch.ScriptModule):
                yield key, value, key
    elif hasattr(type(value), "__slots__") and _is_searched(type(value).__module__):
        for key, member in getmembers(type(value)):
            if isinstance(member, MemberDescriptorType) and not key.startswith("__"):
                yield key, value, key


def _joined(name: str, key: object) -> str:
    """As the user would write it, so without the dicts in which a module keeps its parts."""
    if key in ("", "_modules", "_parameters", "_buffers"):
        return name
    return f"{name}.{key}" if name else str(key)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided


def _bytes_of(tensor: Tensor) -> Tensor:
    """So that NaN equals NaN."""
    return tensor.to_dense().resolve_conj().contiguous().view(-1).view(torch.uint8)


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if _is_dense(tensor) else 0


def _memory_id(tensor: Tensor) -> int:
    """The same for a tensor and its views."""
    return tensor.untyped_storage().data_ptr() if _is_dense(tensor) else id(tensor)


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor cannot be written to."""
    if not _is_dense(tensor) or 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
