"""The envelope around every message: msgpack, a version and a type."""

import zlib
from typing import Any, ClassVar, TypeVar

import msgpack
from pydantic import BaseModel, ConfigDict, Field, ValidationError

VERSION = 1
MAX_MESSAGE_BYTES = 4 * 2**20


class Message(BaseModel):
    """Typed data that ignores unknown fields, so that a newer sender may add some."""

    model_config = ConfigDict(frozen=True, extra="ignore")
    # Its `type` in the envelope, if it travels on its own. Stored too, so it can never change.
    wire_type: ClassVar[str | None] = None

    def __init_subclass__(cls, wire_type: str | None = None) -> None:
        cls.wire_type = wire_type


AnyMessage = TypeVar("AnyMessage", bound=Message)
Value = TypeVar("Value")


def added(default: Value) -> Value:
    """Declares a field that came after a release. While unused it is left out of every dump, so
    that what is stored or sent stays as that release wrote it, and can still read it.
    """
    return Field(default=default, exclude_if=lambda value: value == default)


class BadMessage(ValueError):
    """Bytes that are not a message of the expected kind."""


def encode(message: Message, beside: Message | None = None, *, checksum: bool = False) -> bytes:
    """The fields of `beside` can be read with `peek`.

    A checksum is for a message that is stored. Decoding verifies any that it finds."""
    assert message.wire_type, f"{type(message).__name__} is only a part of other messages"
    fields = {"v": VERSION, "type": message.wire_type, **message.model_dump()}
    body = msgpack.packb(fields := fields | beside.model_dump() if beside else fields)
    return msgpack.packb(fields | {"checksum": zlib.crc32(body)}) if checksum else body


def decode(body: bytes, *kinds: type[AnyMessage], largest: int = MAX_MESSAGE_BYTES) -> AnyMessage:
    """Read a message of one of the given kinds, or raise BadMessage."""
    fields = _unpack(body, largest)
    if fields.get("v") != VERSION:
        raise BadMessage(f"message version {fields.get('v')!r:.20} is not the supported {VERSION}")
    for kind in kinds:
        if kind.wire_type and fields.get("type") == kind.wire_type:
            return _validate(fields, kind)
    raise BadMessage(f"unexpected message type {fields.get('type')!r:.40}")


def peek(body: bytes, kind: type[AnyMessage]) -> AnyMessage:
    """Read just the fields of `kind`, whatever the message's version and type."""
    return _validate(_unpack(body), kind)


def _unpack(body: bytes, largest: int = MAX_MESSAGE_BYTES) -> dict[str, Any]:
    if len(body) > largest:
        raise BadMessage(f"message of {len(body)} bytes is over the limit of {largest}")
    try:
        fields = msgpack.unpackb(body)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise BadMessage(f"garbled or cut-short message: {error}") from error
    if not isinstance(fields, dict):
        raise BadMessage("garbled message: not a map")
    if "checksum" in fields and fields.pop("checksum") != zlib.crc32(msgpack.packb(fields)):
        raise BadMessage("damaged message: it does not match its checksum")
    return fields


def _validate(fields: dict[str, Any], kind: type[AnyMessage]) -> AnyMessage:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise BadMessage(f"invalid {kind.__name__}: {where:.100}: {first['msg']:.200}") from error
