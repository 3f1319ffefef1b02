"""How messages name things that are not in them."""

from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeInt

from fedq_protos.wire import Message

POOL = "pool"

# These become parts of file and queue names.
Identifier = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,63}$")]
SiteName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Blob(Message):
    """Immutable bytes, named by their hash."""

    sha256: Sha256
    size: NonNegativeInt


class Code(Message):
    """A `module:name` to import, and the hash of that module's source where it has one."""

    name: str
    digest: Sha256 | None = None


def importable(name: str) -> str:
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *attribute.split("."))):
        raise ValueError(f"{name!r} must have the form module:function, such as 'model:build'")
    return name


Importable = Annotated[str, AfterValidator(importable)]


MAX_WORKER_NAME = 100


def worker_name(name: str) -> str:
    if not (name.isprintable() and name.strip() and len(name) <= MAX_WORKER_NAME):
        raise ValueError(f"a worker's name is 1 to {MAX_WORKER_NAME} printable characters")
    return name


WorkerName = Annotated[str, AfterValidator(worker_name)]


def is_client_name(name: str) -> bool:
    """It becomes the name of a file."""
    return name.isprintable() and 0 < len(name.encode()) <= 100 and not {"/", "\\"} & set(name)
