"""State that a model keeps where no snapshot of it reaches, found so that it can be named."""

import random
from collections.abc import Iterator
from types import FunctionType, ModuleType

import numpy as np
import torch

from fedq_common.snapshots import Snapshot
from fedq_worker.trainer.pytorch.replica import Replica

# These make a run unrepeatable, but hold nothing of a client's data.
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_NOT_USERS = {"builtins", "torch", "numpy", "fedq_common"}


class OutsideState:
    """Class attributes, globals and default arguments that the model's code names."""

    def __init__(self, replica: Replica) -> None:
        self._owners = [*dict.fromkeys(map(type, replica.model.modules())), replica.objective.rule]
        self._values = self._found()
        self._snapshot = Snapshot({"": self._values})
        self._iterators = replica.snapshot().iterators + self._snapshot.iterators

    def changed(self) -> set[str]:
        self._values.update(self._found())
        changes = (change.name for change in self._snapshot.changes())
        return {*changes, *self._snapshot.written(), *self._iterators}

    def _found(self) -> dict[str, object]:
        found: dict[str, object] = {}
        waiting, seen = list[object](self._owners), set()
        while waiting:
            owner = waiting.pop()
            owner = owner if isinstance(owner, type | FunctionType) else type(owner)
            if owner in seen or str(owner.__module__).partition(".")[0] in _NOT_USERS:
                continue
            seen.add(owner)
            for name, value in _named_by(owner):
                value = getattr(value, "__func__", value)
                if isinstance(value, type | FunctionType):
                    waiting.append(value)
                elif not isinstance(value, (ModuleType, *_GENERATORS)):
                    found[name] = value
        return found


def _named_by(owner: type | FunctionType) -> Iterator[tuple[str, object]]:
    if isinstance(owner, type):
        yield from (("", base) for base in owner.__bases__)
    else:
        yield f"the default arguments of {owner.__qualname__}", owner.__defaults__
        for name in owner.__globals__.keys() & set(owner.__code__.co_names):
            yield f"the global {name}", owner.__globals__[name]
    for name, value in vars(owner).items():
        if not name.startswith("__") or callable(value):
            yield f"{owner.__name__}.{name}", value
