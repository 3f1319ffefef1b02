"""PySyft 0.2.9's protobuf messages for torch objects. Needs the `syft` extra."""

try:
    import google.protobuf  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "fedq.serde.syft needs protobuf: install fedq with its extra, as fedq[syft]",
        name=error.name,
    ) from error

from fedq.serde.syft._limits import TorchSerializationException
from fedq.serde.syft._messages import dumps, loads

__all__ = ["TorchSerializationException", "dumps", "loads"]
