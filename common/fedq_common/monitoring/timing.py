"""How often something was done, and how long that took in all."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Timing:
    count: int = 0
    seconds: float = 0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """A block that fails or is cancelled does not count."""
        started = time.monotonic()
        yield
        self.count += 1
        self.seconds += time.monotonic() - started
