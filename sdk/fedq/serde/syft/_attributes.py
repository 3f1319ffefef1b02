"""The messages that describe a tensor: id, size, dtype, device and memory format."""

import secrets

import torch

from fedq.serde._errors import Refused
from fedq.serde.syft._limits import MAX_DIMENSION, TorchSerializationException
from fedq_protos import syft_pb2 as pb
from fedq_protos.settings import unknown

# The dtypes that TensorData has a list for.
LISTED_DTYPES = {
    "uint8": torch.uint8,
    "int8": torch.int8,
    "int16": torch.int16,
    "int32": torch.int32,
    "int64": torch.int64,
    "float16": torch.float16,
    "float32": torch.float32,
    "float64": torch.float64,
    "bool": torch.bool,
    "qint8": torch.qint8,
    "quint8": torch.quint8,
    "qint32": torch.qint32,
    "bfloat16": torch.bfloat16,
}
_DTYPES = {
    str(dtype): dtype
    for dtype in (*LISTED_DTYPES.values(), torch.complex32, torch.complex64, torch.complex128)
}
_MEMORY_FORMATS = {
    "contiguous_format": torch.contiguous_format,
    "channels_last": torch.channels_last,
    "channels_last_3d": torch.channels_last_3d,
    "preserve_format": torch.preserve_format,
}


def write_id(value: object) -> pb.Id:
    match value:
        case None:
            # PySyft files objects by id, so each needs its own, whatever the seed.
            return pb.Id(id_int=secrets.randbits(63))
        case str():
            return pb.Id(id_str=value)
        case int() if not isinstance(value, bool) and -(2**63) <= value < 2**63:
            return pb.Id(id_int=value)
    raise TorchSerializationException(f"an id is a string or a 64-bit integer, not {value!r}")


def read_id(message: pb.Id) -> int | str | None:
    if message.HasField("id_int"):
        return message.id_int
    return message.id_str if message.HasField("id_str") else None


def write_size(size: torch.Size) -> pb.Size:
    if not all(0 <= dimension <= MAX_DIMENSION for dimension in size):
        raise TorchSerializationException(
            f"each dimension must lie between 0 and {MAX_DIMENSION:,}, unlike {list(size)}"
        )
    return pb.Size(dims=size)


def read_size(message: pb.Size) -> torch.Size:
    if (lowest := min(message.dims, default=0)) < 0:
        raise Refused(f"it has the negative dimension {lowest}")
    return torch.Size(message.dims)


def write_dtype(dtype: torch.dtype) -> pb.TorchDType:
    if str(dtype) not in _DTYPES:
        raise TorchSerializationException(f"PySyft has no dtype {dtype}")
    return pb.TorchDType(torch_type=str(dtype))


def read_dtype(message: pb.TorchDType) -> torch.dtype:
    if message.torch_type not in _DTYPES:
        raise Refused(unknown_name("dtype", message.torch_type, list(_DTYPES)))
    return _DTYPES[message.torch_type]


def write_device(device: torch.device) -> pb.Device:
    return pb.Device(type=device.type)


def read_device(message: pb.Device) -> torch.device:
    device = torch.device(message.type)
    if str(device) != message.type:  # Torch wraps a large index around.
        raise Refused(f"torch has no device {message.type!r}")
    return device


def write_memory_format(memory_format: torch.memory_format) -> pb.MemoryFormat:
    return pb.MemoryFormat(memory_format_type=str(memory_format).removeprefix("torch."))


def read_memory_format(message: pb.MemoryFormat) -> torch.memory_format:
    name = message.memory_format_type
    if name not in _MEMORY_FORMATS:
        raise Refused(unknown_name("memory format", name, list(_MEMORY_FORMATS)))
    return _MEMORY_FORMATS[name]


def unknown_name(kind: str, name: object, known: list[str]) -> str:
    """Shortened, because the sender chooses how long a name is."""
    return unknown(kind, str(name)[:60], known)
