"""Keeping secrets out of the settings that a page, a report or a tracker shows."""

import re

# Some only at the end, so that `tokenizer` and `pad_token_id` are not taken for secrets.
_SECRET_KEY = re.compile(
    r"passw|passphrase|secret|credential|authorization|(api|access)_?key|(token|auth|key)$", re.I
)
_URL = re.compile(r"(?P<scheme>\w://)(?:\S*@)?(?P<place>[^\s?]*)(?:\?\S*)?")


def names_a_secret(key: str) -> bool:
    return bool(_SECRET_KEY.search(key))


def without_logins(text: str) -> str:
    """Each URL loses its user and password, and its query, which may hold a signature."""
    return _URL.sub(r"\g<scheme>\g<place>", text)
