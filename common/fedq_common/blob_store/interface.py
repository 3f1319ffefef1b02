"""What coordinators and the pool's workers need from a store that they share."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

# Below this, a store's requests cost more than the broker does.
SMALLEST_STORED_BYTES = 2**20
# While this file is in a namespace, a worker knows that it sees the coordinator's very store.
MARKER = "open"


class BlobNamespace(Protocol):
    """One coordinator's files. Nothing in it is the only copy of anything committed.

    Every method raises OSError if the store fails.
    """

    async def open(self) -> None:
        """Write the marker."""

    async def is_open(self) -> bool: ...

    async def put(self, name: str, file: Path) -> None:
        """`file` must never change afterwards, since the store may share it."""

    async def get(self, name: str, size: int, file: Path) -> None:
        """Replaces `file`, which must then not be changed. Fails if the size is another."""

    async def names(self) -> list[str]: ...

    async def delete(self, name: str) -> None:
        """Does nothing if there is no such file."""

    async def close(self) -> None:
        """Remove the namespace and all that is in it."""


# Gives the namespace of the coordinator that has this inbox.
BlobStore = Callable[[str], BlobNamespace]


def require_size(name: str, found: int, expected: int) -> None:
    if found != expected:
        raise OSError(f"{name} has {found} bytes, not {expected}")
