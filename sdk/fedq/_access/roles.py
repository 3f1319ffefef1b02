"""The least that each kind of broker user needs."""

import re
from typing import Literal, NamedTuple

from fedq_common.errors import InvalidInput

Kind = Literal["site", "user"]

_NOTHING = "^$"
# No dot, so that a site's patterns cannot match another site's names.
_NAMES = {
    "site": (r"[a-z0-9][a-z0-9_-]{0,63}", "lower-case letters, digits, - and _"),
    "user": (r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}", "letters, digits and any of - _ . @"),
}


class Permissions(NamedTuple):
    configure: str
    write: str
    read: str


SUBMITTER = Permissions(_NOTHING, "^service$", _NOTHING)


def of_site(name: str) -> Permissions:
    """Weights are shared between sites, on streams whose names cannot be guessed."""
    return Permissions(_NOTHING, rf"^up\.{name}$", rf"^(tasks\.{name}|(model|data\.{name})\.\w+)$")


def permissions_for(kind: Kind, name: str) -> Permissions:
    require_name(kind, name)
    return of_site(name) if kind == "site" else SUBMITTER


def require_name(kind: Kind, name: str) -> None:
    pattern, rule = _NAMES[kind]
    if not re.fullmatch(pattern, name):
        raise InvalidInput(
            f"{name!r:.80} cannot name a {kind}: use up to 64 {rule}, "
            "and start with a letter or digit"
        )


def holder_of(login: str, permissions: Permissions) -> tuple[Kind, str] | None:
    """The site or person that a broker user stands for, told from what it may write to."""
    if site := re.fullmatch(r"\^up\\\.([\w-]+)\$", permissions.write):
        return "site", site[1]
    return ("user", login) if permissions.write == SUBMITTER.write else None
