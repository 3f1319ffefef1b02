"""Which message holds which object."""

import io
from collections.abc import Callable
from typing import Any, Literal

import torch
from google.protobuf.message import EncodeError, Message

from fedq.serde import _archives
from fedq.serde._errors import Refused, reading
from fedq.serde.syft import _attributes, _tensor_data, _tensors
from fedq.serde.syft._attributes import unknown_name
from fedq.serde.syft._limits import MAX_BYTES, TorchSerializationException, too_large
from fedq_protos import syft_pb2 as pb


def dumps(obj: object, strategy: Literal["torch", "numpy", "all"] = "torch") -> bytes:
    """The message for a tensor, parameter, size, dtype, device, memory format or TorchScript.

    `strategy` is the form that tensors take. Raises TorchSerializationException.
    """
    if strategy not in _tensors.STRATEGIES:
        raise TorchSerializationException(
            unknown_name("strategy", strategy, list(_tensors.STRATEGIES))
        )
    try:
        data = _write(obj, strategy).SerializeToString()
    except ValueError as error:  # Such as a label that is not valid Unicode.
        raise TorchSerializationException(f"cannot encode the object: {error}") from error
    except EncodeError as error:
        raise too_large("the object") from error
    if len(data) > MAX_BYTES:
        raise too_large("the object")
    return data


def loads(data: bytes | bytearray | memoryview, message: str, *, trusted: bool = False) -> Any:
    """The object in `data`, on the CPU. `message` names its type, such as "TorchTensor".

    `trusted=True` accepts TorchScript, so its author can run code here.
    Raises TorchDeserializationException.
    """
    with reading(f"the {message} message"):
        if message not in _READERS:
            raise Refused(unknown_name("message", message, list(_READERS)))
        if message in _SCRIPTS and not trusted:
            raise Refused("TorchScript is code. Pass trusted=True if its author may run code here")
        if memoryview(data).nbytes > MAX_BYTES:
            raise Refused("it exceeds the 2 GiB of a protobuf message")
        return _READERS[message](getattr(pb, message).FromString(bytes(data)))


def _write(obj: object, strategy: str) -> Message:
    match obj:
        case torch.nn.Parameter():
            return _tensors.write_parameter(obj, strategy)
        case torch.Tensor():
            return _tensors.write_tensor(obj, strategy)
        case torch.Size():
            return _attributes.write_size(obj)
        case torch.dtype():
            return _attributes.write_dtype(obj)
        case torch.device():
            return _attributes.write_device(obj)
        case torch.memory_format():
            return _attributes.write_memory_format(obj)
    if _archives.is_torchscript_instance(obj):
        return _write_script(obj, strategy)
    hint = "; script or trace it first" if isinstance(obj, torch.nn.Module) else ""
    raise TorchSerializationException(f"PySyft has no message for a {type(obj).__name__}{hint}")


def _write_script(script: object, strategy: str) -> Message:
    if strategy != "torch":
        raise TorchSerializationException(
            f"TorchScript keeps its tensors in torch's own form, not in strategy {strategy!r}"
        )
    try:
        # The bytes of the other two script messages would be the same.
        return pb.ScriptModule(obj=_archives.save(script))
    except RuntimeError as error:
        raise TorchSerializationException(f"torch cannot save this script: {error}") from error


def _read_script(message: pb.ScriptModule | pb.ScriptFunction | pb.TracedModule) -> object:
    file = io.BytesIO(message.obj)
    if not _archives.holds_torchscript(file):
        raise Refused("it holds no TorchScript archive")
    return _archives.load_trusted(file, torch.device("cpu"))


_SCRIPTS = ("ScriptModule", "ScriptFunction", "TracedModule")
_READERS: dict[str, Callable[[Any], object]] = {
    "TorchTensor": _tensors.read_tensor,
    "Parameter": _tensors.read_parameter,
    "TensorData": _tensor_data.read_data,
    "Id": _attributes.read_id,
    "Size": _attributes.read_size,
    "TorchDType": _attributes.read_dtype,
    "Device": _attributes.read_device,
    "MemoryFormat": _attributes.read_memory_format,
    **dict.fromkeys(_SCRIPTS, _read_script),
}
