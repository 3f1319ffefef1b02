"""Tensors and modules as bytes, under the names that DLR's fl-demonstrator gives its functions.

Loading runs no code from the bytes unless the caller passes `trusted=True`.
PySyft's protobuf messages are in `fedq.serde.syft`.
"""

from fedq.serde._archives import is_torchscript_instance
from fedq.serde._errors import TorchDeserializationException
from fedq.serde._functions import (
    from_torch,
    from_torch_module,
    from_torch_module_or_tensor,
    from_torch_tensor,
    to_torch,
    to_torch_module,
    to_torch_module_or_tensor,
    to_torch_tensor,
)

__all__ = [
    "TorchDeserializationException",
    "from_torch",
    "from_torch_module",
    "from_torch_module_or_tensor",
    "from_torch_tensor",
    "is_torchscript_instance",
    "to_torch",
    "to_torch_module",
    "to_torch_module_or_tensor",
    "to_torch_tensor",
]
