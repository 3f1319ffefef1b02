"""Which memory a step uses without having allocated it. A graph holds only its address."""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.inputs: dict[UntypedStorage, Tensor] = {}
        self._allocated = WeakSet[UntypedStorage]()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, Tensor) and _storage(tensor) not in self._allocated:
                self.inputs[_storage(tensor)] = tensor
        result = func(*args, **(kwargs or {}))
        self._allocated.update(each for each in storages_in(result) if each not in self.inputs)
        return result


def inputs_of(step: Callable[[], None]) -> set[UntypedStorage]:
    """Runs the step once. Only memory on the GPU counts."""
    with _Watch() as watch:
        step()
    return {memory for memory, tensor in watch.inputs.items() if tensor.is_cuda and memory.nbytes()}


def storages_in(nested: object) -> Iterator[UntypedStorage]:
    return (_storage(leaf) for leaf in tree_leaves(nested) if isinstance(leaf, Tensor))


def _storage(tensor: Tensor) -> UntypedStorage:
    if tensor.layout is torch.strided:
        return tensor.untyped_storage()
    return (tensor._values() if tensor.is_sparse else tensor.values()).untyped_storage()
