"""Who is asking."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from fedq_common.errors import NotAllowed
from fedq_protos.service import Info


@dataclass
class Caller:
    user: str
    is_admin: bool
    call: str
    # What to tell the caller while its call is taking long.
    obstacle: Callable[[], str | None] = lambda: None
    # It would wait for a worker for ever, so it is given up once the caller has left.
    awaits_sites: bool = False
    # Set while one of its tries is unanswered. Between them, it may have left.
    is_listening: asyncio.Event = field(default_factory=asyncio.Event)

    def owns(self, info: Info) -> bool:
        return self.is_admin or info.owner == self.user

    def must_own(self, info: Info, action: str) -> None:
        if not self.owns(info):
            raise NotAllowed(
                f"{self.user} may not {action} {label(info)}: "
                f"only its submitter, {info.owner}, or an administrator may"
            )


def label(info: Info) -> str:
    return f"{info.name!r} ({info.identifier})" if info.name else info.identifier
