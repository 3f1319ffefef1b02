"""The `torch` and `numpy` strategies: a tensor as the bytes of one file."""

import io
import math

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from fedq.serde import _archives
from fedq.serde._errors import Refused
from fedq.serde.syft._attributes import LISTED_DTYPES
from fedq.serde.syft._limits import MAX_BYTES, TorchSerializationException

_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


def write_torch(tensor: Tensor) -> bytes:
    # A view would take its whole storage along, and with it values that were not meant to leave.
    own = tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)
    # PySyft's torch reads only the old format, which in turn lacks the newer dtypes.
    is_new = tensor.dtype not in LISTED_DTYPES.values()
    return _archives.save(own, _use_new_zipfile_serialization=is_new)


def read_torch(content: bytes) -> Tensor:
    try:
        loaded = _archives.load_restricted(io.BytesIO(content), torch.device("cpu"))
    except _archives.NeedsTrust as error:
        raise Refused(f"{error}. A tensor's contents are never trusted with code") from error
    if not isinstance(loaded, Tensor):
        raise Refused(f"its contents are a {type(loaded).__name__}, not a tensor")
    # This sheds the attributes that a pickle can set, which may even hide methods.
    tensor = Tensor.detach(loaded).requires_grad_(loaded.requires_grad)
    is_dense = tensor.layout == torch.strided
    if tensor.is_meta or (is_dense and tensor.untyped_storage().nbytes() > len(content)):
        raise Refused("its tensor's values are not in the message")
    # With a stride of zero, one value fills any shape.
    if tensor.numel() * tensor.element_size() > MAX_BYTES:
        raise Refused(f"the shape {list(tensor.shape)} is more than a message can hold")
    return tensor


def write_numpy(tensor: Tensor) -> bytes:
    try:
        array = tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise TorchSerializationException(
            f"strategy 'numpy' cannot hold this tensor of {tensor.dtype}; use 'torch'"
        ) from error
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()


def read_numpy(content: bytes) -> Tensor:
    file = io.BytesIO(content)
    if (version := npy.read_magic(file)) not in _HEADER_READERS:
        raise Refused(f"no tensor is written in version {version} of .npy")
    shape, _, dtype = _HEADER_READERS[version](file)
    if dtype.kind not in "biufc":
        raise Refused(f"it holds values of {dtype}, not numbers")
    if (lowest := min(shape, default=0)) < 0:
        raise Refused(f"it has the negative dimension {lowest}")
    # Numpy would allocate whatever the header claims.
    if (size := len(content) - file.tell()) != math.prod(shape) * dtype.itemsize:
        raise Refused(f"it has {size:,} bytes of {dtype} for the shape {list(shape)}")
    file.seek(0)
    array = npy.read_array(file, allow_pickle=False)
    return torch.from_numpy(array.astype(dtype.newbyteorder("="), copy=False))
