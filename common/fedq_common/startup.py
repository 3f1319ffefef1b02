"""Starting fedq's own processes."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

VARIABLE_PREFIX = "FEDQ_"


def environment_for_children() -> dict[str, str]:
    """Without this process's settings, which may hold a password and are not meant for a child."""
    return {key: text for key, text in os.environ.items() if not key.startswith(VARIABLE_PREFIX)}


@contextmanager
def quick_imports() -> Iterator[None]:
    """Over a third of the time that torch takes to import goes on searching it for garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
