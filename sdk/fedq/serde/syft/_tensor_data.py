"""The `all` strategy: a tensor's values as a protobuf list."""

import math

import numpy as np
import torch
from torch import Tensor

from fedq.serde._errors import Refused
from fedq.serde.syft._attributes import LISTED_DTYPES, read_size, unknown_name, write_size
from fedq.serde.syft._limits import MAX_RANK, TorchSerializationException
from fedq_protos import syft_pb2 as pb

_STORED_AS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}


def write_data(tensor: Tensor) -> pb.TensorData:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in LISTED_DTYPES:
        raise TorchSerializationException(f"strategy 'all' cannot hold {name}; use 'torch'")
    message = pb.TensorData(shape=write_size(tensor.shape), dtype=name)
    if tensor.is_quantized:
        if tensor.qscheme() != torch.per_tensor_affine:
            raise TorchSerializationException(
                "strategy 'all' cannot hold a scale for each channel; use 'torch'"
            )
        message.is_quantized = True
        message.scale, message.zero_point = tensor.q_scale(), tensor.q_zero_point()
        tensor = tensor.int_repr()
    values = getattr(message, f"contents_{name}")
    # In slices, as Python's numbers take many times the room of the tensor's.
    for part in tensor.flatten().split(2**16):
        values.extend(part.tolist())
    return message


def read_data(message: pb.TensorData) -> Tensor:
    name = message.dtype
    if name not in LISTED_DTYPES:
        raise Refused(unknown_name("dtype", name, list(LISTED_DTYPES)))
    dtype = LISTED_DTYPES[name]
    if message.is_quantized != (dtype in _STORED_AS):
        raise Refused(f"is_quantized is {message.is_quantized} for the dtype {name}")
    for other in LISTED_DTYPES:
        if other != name and getattr(message, f"contents_{other}"):
            raise Refused(f"its dtype is {name}, but it holds values of {other}")
    if len(message.shape.dims) > MAX_RANK:
        raise Refused(f"it has more than {MAX_RANK} dimensions")
    shape, values = read_size(message.shape), getattr(message, f"contents_{name}")
    if len(values) != math.prod(shape):
        raise Refused(f"it has {len(values):,} values for the shape {list(shape)}")

    wide = torch.from_numpy(np.array(values, np.float64 if dtype.is_floating_point else np.int64))
    tensor = wide.to(_STORED_AS.get(dtype, dtype))
    if not dtype.is_floating_point and not tensor.long().equal(wide):
        raise Refused(f"a value lies outside the range of {name}")
    tensor = tensor.reshape(shape)
    if not message.is_quantized:
        return tensor
    limits = torch.iinfo(tensor.dtype)
    if not limits.min <= message.zero_point <= limits.max:
        raise Refused(f"the zero point {message.zero_point} lies outside the range of {name}")
    # The public route goes through floats, which cannot hold every qint32.
    return torch._make_per_tensor_quantized_tensor(tensor, message.scale, message.zero_point)
