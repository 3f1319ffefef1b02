"""Counting the users of something that several may share."""

from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

Key = TypeVar("Key")


def count_down(users: Counter[Key], keys: Iterable[Key]) -> None:
    """Forget a key with its last user. Unlike `-=`, this looks at no other key."""
    for key in keys:
        if left := users[key] - 1:
            users[key] = left
        else:
            del users[key]
