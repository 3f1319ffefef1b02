"""The order of work on a device, and the transfers to and from it.

The host only enqueues a GPU's work, and two streams run in any order unless one follows a mark
in the other. The CPU does everything at once, so there all of this is trivial.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fedq_common.tensors import Tensors

# A point in a stream.
Mark = Any

MAX_LANES = 8
# How far transfers may run ahead of the steps that use them.
_AHEAD_BYTES = 2**28
_AHEAD_TRANSFERS = 256


class Streams:
    lanes = 1

    @contextmanager
    def lane(self, index: int) -> Iterator[None]:
        """Make current this lane's stream and random generator."""
        yield

    def mark(self) -> Mark:
        """The end of all that the current stream has been given."""

    def follow(self, mark: Mark, keeping: Iterable[Tensor] = ()) -> None:
        """Have the current stream wait. `keeping` may then be freed while it still uses them."""

    def send(self, tensors: Tensors) -> Tensors:
        """From the host, for the current stream. They may be the same tensors."""
        return tensors

    def fetch(self, tensors: Tensors) -> Callable[[], Tensors]:
        """Start on copies for the host. Call the result before the tensors change."""
        return lambda: {name: each.contiguous() for name, each in tensors.items()}


class CudaStreams(Streams):
    """Owns a stream and a random generator for each lane, for as long as the process lives."""

    lanes = MAX_LANES

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # All at once, since torch deals out the same 32 streams over and over.
        self.capturing, self._sending, *self._lanes = (
            torch.cuda.Stream(device) for _ in range(2 + MAX_LANES)
        )
        # Before torch 2.13, all graphs of one generator read their seed from the same tensor.
        self._generators = [torch.Generator(device) for _ in range(MAX_LANES)]
        self._ahead: deque[tuple[Mark, int]] = deque()
        self._ahead_bytes = 0

    @contextmanager
    def lane(self, index: int) -> Iterator[None]:
        default = torch.cuda.default_generators[self._device.index]
        usual = default.graphsafe_get_state()
        default.graphsafe_set_state(self._generators[index])
        try:
            with torch.cuda.stream(self._lanes[index]):
                yield
        finally:
            default.graphsafe_set_state(usual)

    def mark(self) -> Mark:
        return torch.cuda.current_stream(self._device).record_event()

    def follow(self, mark: Mark, keeping: Iterable[Tensor] = ()) -> None:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(mark)
        for tensor in keeping:
            tensor.record_stream(stream)

    def send(self, tensors: Tensors) -> Tensors:
        while self._ahead_bytes > _AHEAD_BYTES or len(self._ahead) > _AHEAD_TRANSFERS:
            reached, nbytes = self._ahead.popleft()
            self._ahead_bytes -= nbytes
            reached.synchronize()
        with torch.cuda.stream(self._sending):
            # Torch reuses a pinned buffer only once its copy is done.
            sent = {
                name: each.pin_memory().to(self._device, non_blocking=True)
                for name, each in tensors.items()
            }
        self.follow(self._sending.record_event(), sent.values())
        nbytes = sum(each.nbytes for each in sent.values())
        self._ahead.append((self.mark(), nbytes))
        self._ahead_bytes += nbytes
        return sent

    def fetch(self, tensors: Tensors) -> Callable[[], Tensors]:
        # Torch pins the target of such a copy.
        copies = {
            name: each.detach().contiguous().to("cpu", non_blocking=True)
            for name, each in tensors.items()
        }
        copied = self.mark()

        def wait() -> Tensors:
            copied.synchronize()
            return copies

        return wait


@cache
def cuda_streams(device: torch.device) -> CudaStreams:
    return CudaStreams(device)


def streams_of(device: torch.device) -> Streams:
    return cuda_streams(device) if device.type == "cuda" else Streams()
