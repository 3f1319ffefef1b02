"""Tensors and parameters, with their gradients and the attributes that PySyft gives them."""

import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fedq.serde._errors import Refused
from fedq.serde.syft._attributes import read_id, write_id, write_size
from fedq.serde.syft._limits import (
    MAX_BYTES,
    MAX_DEPTH,
    MAX_RANK,
    TorchSerializationException,
    too_large,
)
from fedq.serde.syft._tensor_data import read_data, write_data
from fedq.serde.syft._tensor_files import read_numpy, read_torch, write_numpy, write_torch
from fedq_protos import syft_pb2 as pb

STRATEGIES = {
    "torch": pb.TorchTensor.SERIALIZER_TORCH,
    "numpy": pb.TorchTensor.SERIALIZER_NUMPY,
    "all": pb.TorchTensor.SERIALIZER_ALL,
}


def write_tensor(tensor: Tensor, strategy: str) -> pb.TorchTensor:
    if strategy == "numpy" and tensor.requires_grad:
        warnings.warn("strategy 'numpy' drops requires_grad; 'torch' keeps it", stacklevel=4)
    message = pb.TorchTensor()
    _fill(message, tensor, strategy, depth=1)
    return message


def write_parameter(parameter: Parameter, strategy: str) -> pb.Parameter:
    message = pb.Parameter(
        id=write_id(getattr(parameter, "id", None)), requires_grad=parameter.requires_grad
    )
    # The message has no place for tags or a description but its inner tensor.
    _check_writable(parameter)
    inner = parameter.detach()
    vars(inner).update(vars(parameter), id=None)
    _fill(message.tensor, inner, strategy, depth=1)
    if (gradient := _gradient(parameter)) is not None:
        _fill(message.grad, gradient, strategy, depth=1)
    return message


def read_tensor(message: pb.TorchTensor, depth: int = 1) -> Tensor:
    if depth > MAX_DEPTH:
        raise Refused(f"its tensors are nested more than {MAX_DEPTH} deep")
    tensor = _read_contents(message)
    vars(tensor).update(
        id=read_id(message.id), tags=set(message.tags), description=message.description
    )
    if message.HasField("chain"):
        vars(tensor).update(child=read_tensor(message.chain, depth + 1))
    if message.HasField("grad_chain"):
        tensor.grad = read_tensor(message.grad_chain, depth + 1)
    return tensor


def read_parameter(message: pb.Parameter) -> Parameter:
    if not message.HasField("tensor"):
        raise Refused("it holds no tensor")
    inner = read_tensor(message.tensor)
    parameter = Parameter(inner, requires_grad=message.requires_grad)
    vars(parameter).update(vars(inner), id=read_id(message.id))
    parameter.grad = read_tensor(message.grad) if message.HasField("grad") else inner.grad
    return parameter


def _read_contents(message: pb.TorchTensor) -> Tensor:
    match message.serializer, message.WhichOneof("contents"):
        case pb.TorchTensor.SERIALIZER_ALL, "contents_data":
            return read_data(message.contents_data)
        case pb.TorchTensor.SERIALIZER_TORCH, "contents_bin":
            return read_torch(message.contents_bin)
        case pb.TorchTensor.SERIALIZER_NUMPY, "contents_bin":
            return read_numpy(message.contents_bin)
    for name, number in STRATEGIES.items():
        if number == message.serializer:
            found = message.WhichOneof("contents") or "no contents"
            raise Refused(f"strategy {name!r} does not go with {found}")
    raise Refused(f"unknown strategy number {message.serializer}")


def _fill(message: pb.TorchTensor, tensor: Tensor, strategy: str, depth: int) -> None:
    """In place, since protobuf copies a message that is put into another."""
    if depth > MAX_DEPTH:
        raise TorchSerializationException(f"tensors are nested more than {MAX_DEPTH} deep")
    _check_writable(tensor)
    _fill_labels(message, tensor)
    message.serializer = STRATEGIES[strategy]
    if strategy == "torch":
        message.contents_bin = write_torch(tensor)
    elif strategy == "numpy":
        message.contents_bin = write_numpy(_dense(tensor))
    else:
        message.contents_data.CopyFrom(write_data(_dense(tensor)))
    if (child := getattr(tensor, "child", None)) is not None:
        _fill(message.chain, child, strategy, depth + 1)
    if (gradient := _gradient(tensor)) is not None:
        _fill(message.grad_chain, gradient, strategy, depth + 1)


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    if not tensor.is_sparse:
        return tensor.to_dense()
    # to_dense loses a lone value whose strides are zero, as in an embedding's gradient.
    tensor = tensor.coalesce()
    dense = torch.zeros(tensor.shape, dtype=tensor.dtype)
    dense[tuple(tensor.indices())] = tensor.values()
    return dense


def _fill_labels(message: pb.TorchTensor, tensor: Tensor) -> None:
    tags, description = getattr(tensor, "tags", None), getattr(tensor, "description", None)
    if not (tags is None or _are_strings(tags)):
        raise TorchSerializationException(f"tags are a collection of strings, not {tags!r}")
    if not isinstance(description, str | None):
        raise TorchSerializationException(f"a description is a string, not {description!r}")
    message.id.CopyFrom(write_id(getattr(tensor, "id", None)))
    message.tags.extend(sorted(tags or ()))
    message.description = description or ""


def _are_strings(tags: Any) -> bool:
    is_collection = isinstance(tags, Collection) and not isinstance(tags, str)
    return is_collection and all(isinstance(tag, str) for tag in tags)


def _check_writable(tensor: Tensor) -> None:
    if type(tensor) not in (Tensor, Parameter):
        raise TorchSerializationException(f"a {type(tensor).__name__} is not a plain tensor")
    if tensor.is_meta or tensor.is_nested or tensor.is_mkldnn:
        raise TorchSerializationException("no message holds a meta, nested or MKL-DNN tensor")
    if tensor.ndim > MAX_RANK:
        raise TorchSerializationException(f"a tensor has at most {MAX_RANK} dimensions")
    write_size(tensor.shape)
    if tensor.numel() * tensor.element_size() > MAX_BYTES:
        raise too_large(f"a tensor of shape {list(tensor.shape)}")


def _gradient(tensor: Tensor) -> Tensor | None:
    # Torch warns when any other tensor is asked.
    gradient = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    if gradient is not None and gradient.dtype != tensor.dtype:
        raise TorchSerializationException(
            f"a gradient of {gradient.dtype} cannot go with a tensor of {tensor.dtype}"
        )
    return gradient
