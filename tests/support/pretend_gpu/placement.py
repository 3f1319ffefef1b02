"""Calls as Python makes them: where their tensors are, and where their results go."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from support.pretend_gpu import card as cards
from support.pretend_gpu.card import memory_of, storage_of

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")

_ANSWERS = {Tensor.device: GPU, Tensor.is_cuda: True, Tensor.is_cpu: False}
_TRANSFERS = {"to", "cpu", "cuda", "type_as"}
_COPIES = {"copy_", "_foreach_copy_"}
_TAKE_BOTH = _COPIES | {
    *("__getitem__", "__setitem__", "__set__", "view_as", "expand_as"),
    *("_has_compatible_shallow_copy_type", "_pack_padded_sequence"),
}
# These read memory without an operator, so `kernels` does not see them.
_HOST_READS = {"tolist", "__repr__", "__format__"}


def tensors_in(value, found=None):
    found = [] if found is None else found
    if isinstance(value, Tensor):
        found.append(value)
    elif isinstance(value, list | tuple):
        for each in value:
            tensors_in(each, found)
    elif isinstance(value, dict):
        tensors_in(list(value.values()), found)
    return found


def _is_gpu(value):
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"


class Placement(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        card, kwargs = cards.current(), kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]
        if card is None or name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if name == "__get__":
            if func.__self__ in _ANSWERS and memory_of(args[0]):
                return _ANSWERS[func.__self__]
            return func(*args, **kwargs)
        if name in _TRANSFERS:
            return _transfer(card, name, *args, **kwargs)
        given = [
            each for each in tensors_in([args, kwargs]) if not torch.nn.parameter.is_lazy(each)
        ]
        on_host = [each for each in given if not memory_of(each)]
        for each in on_host:
            card.require_arrived(storage_of(each))
        if name == "pin_memory":
            assert on_host, "only a tensor on the host can be pinned"
            return args[0].clone()
        if target := kwargs.get("device"):
            is_computing = _is_gpu(target)
            kwargs = kwargs | {"device": CPU} if is_computing else kwargs
        else:
            is_computing = len(on_host) < len(given)
        if is_computing:
            _check_call(card, name, on_host)
        result = _computing(card, is_computing, func, *args, **kwargs)
        if is_computing and name in ("tensor", "as_tensor", "new_tensor"):
            card.allocate(storage_of(result))
        return result


def _check_call(card, name, on_host):
    if name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    if name not in _TAKE_BOTH and any(each.ndim for each in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    is_upload = name in ("tensor", "as_tensor", "new_tensor") or (name in _COPIES and on_host)
    if is_upload or name in _HOST_READS:
        card.host_waits(card.now(), is_hidden=True)


def _computing(card, is_computing, func, *args, **kwargs):
    before, card.thread.is_computing = card.thread.is_computing, is_computing
    try:
        return func(*args, **kwargs)
    finally:
        card.thread.is_computing = before


def _transfer(card, name, tensor, *args, copy=False, **kwargs):
    if name in ("cpu", "cuda"):
        args = (name,)
    elif args and isinstance(other := args[0], Tensor):
        args = (GPU if memory_of(other) else CPU, other.dtype)
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    was_there = bool(memory_of(tensor))
    goes_there = _is_gpu(device) if device else was_there
    moves = was_there != goes_there
    options = {"dtype": dtype, "memory_format": layout or torch.preserve_format}
    if layout and not (copy or moves) and tensor.is_contiguous(memory_format=layout):
        options["memory_format"] = torch.preserve_format
    result = _computing(card, goes_there, tensor.to, copy=copy or moves, **options)
    if moves and not non_blocking:
        card.host_waits(card.now(), is_hidden=True)
    elif moves and was_there:
        storage_of(result).copied_at = {card.stream: card.now()[card.stream]}
    return result
