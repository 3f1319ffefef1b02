"""What a message can hold."""

from fedq_common.errors import FedqError

MAX_BYTES = 2**31 - 1  # Protobuf's own.
MAX_DIMENSION = 2**31 - 1  # Sizes are int32.
MAX_RANK = 64  # Most of torch's operators stop here.
MAX_DEPTH = 32  # Of tensors within tensors; protobuf's parser gives up at 100 levels.


class TorchSerializationException(FedqError):
    """PySyft's messages cannot hold this object, or not in this strategy."""


def too_large(what: str) -> TorchSerializationException:
    return TorchSerializationException(
        f"{what} exceeds the 2 GiB of a protobuf message; split it, or use fedq.serde.from_torch"
    )
