"""Starting fedq's own processes."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from fedq_common.concurrency import in_thread

VARIABLE_PREFIX = "FEDQ_"


def environment_for_children() -> dict[str, str]:
    """Without this process's settings, which may hold a password and are not meant for a child."""
    return {key: text for key, text in os.environ.items() if not key.startswith(VARIABLE_PREFIX)}


async def import_aside(*modules: str) -> None:
    """In a thread, so that health probes are answered in the seconds that torch takes."""
    with quick_imports():
        for module in modules:
            await in_thread(import_module, module)


@contextmanager
def quick_imports() -> Iterator[None]:
    """Over a third of the time that torch takes to import goes on searching it for garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory(block_bytes: int) -> None:
    """Have blocks up to this size used again, and not faulted in anew for each step or chunk.

    glibc does so once it has freed one of them, if that was under 32 MiB. It then keeps twice as
    much before it gives any back. See M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(block_bytes)
