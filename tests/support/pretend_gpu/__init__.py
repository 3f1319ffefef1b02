"""A pretend CUDA device that computes on the CPU, so that fedq's CUDA branches run without a GPU.

| Module    | What it models                                                                |
|-----------|-------------------------------------------------------------------------------|
| card      | Capacity, the order of work on streams, and errors that outlast their cause   |
| placement | Which device a tensor is on, transfers, and reads that make the host wait     |
| kernels   | Random generators, and graphs that hold addresses and skip Python             |
| api       | `torch.cuda`, as fedq and the tests see it                                    |

It has no CUDA kernels, no cuDNN and no allocator, and everything happens at once. So it shows
nothing of speed, of rounding on a GPU, or of which operators CUDA can capture.
"""

import json
import os
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

VARIABLE = "PRETEND_GPU"
STARTUP = Path(__file__).parent / "startup"


class PretendGpu:
    """A test's handle on the device, in its own process and in all that it starts."""

    def __init__(self, folder):
        self._journal = folder / "pretend-gpu.log"
        self._journal.touch()
        self.settings = {"journal": str(self._journal)}

    def change(self, **settings):
        """See `card.Settings`."""
        from support.pretend_gpu import card

        self.settings |= settings
        os.environ[VARIABLE] = json.dumps(self.settings)
        card.current().settings = card.Settings(**self.settings)

    @contextmanager
    def installed(self):
        from support.pretend_gpu import api

        with api.installed(self.settings) as self.card:
            yield self

    def entries(self, kind):
        lines = (line.partition(" ") for line in self._journal.read_text().splitlines())
        return [text for its_kind, _, text in lines if its_kind == kind]

    def forget(self):
        self._journal.write_text("")

    @property
    def misuses(self):
        """Races and reads of freed memory, which a real GPU would not report."""
        return self.entries("misuse")

    @property
    def replays(self):
        """How many each stream has made."""
        return Counter(self.entries("replay"))
