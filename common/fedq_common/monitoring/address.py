"""Where to listen, as an option gives it."""

import re
from typing import NamedTuple

from fedq_common.errors import InvalidInput

LOOPBACK = "127.0.0.1"
OFF = "off"

_HOST_AND_PORT = re.compile(r"(?:(?:\[([^\]]+)\]|([\w.-]+)):)?(\d{1,5})", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int
    # Nobody asked for this port, so if it is taken any other will do.
    is_default: bool = False

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(option: str, text: str | None, default_port: int | None = None) -> Address | None:
    """None if nothing is to be served."""
    if text is None and default_port:
        return Address(LOOPBACK, default_port, is_default=True)
    if text in (None, OFF):
        return None
    if not (match := _HOST_AND_PORT.fullmatch(text or "")) or int(match[3]) > 65535:
        raise InvalidInput(
            f"{option}: {text!r} is not [HOST:]PORT or {OFF}; "
            "give 9100 for this machine alone, or 0.0.0.0:9100 for every interface"
        )
    return Address(match[1] or match[2] or LOOPBACK, int(match[3]))
