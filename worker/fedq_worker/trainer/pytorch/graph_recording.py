"""Recording the kernels of one step as a CUDA graph."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from fedq_common.errors import one_line
from fedq_worker.trainer.pytorch.devices import DeviceLost
from fedq_worker.trainer.pytorch.streams import cuda_streams

Step = Callable[[], None]

_WARM_UP_STEPS = 3


def record(step: Step) -> Step:
    """Run `step` a few times, then return a function that replays its kernels.

    The graph draws from the random generator state that is current now, which is its lane's.
    """
    lane = torch.cuda.current_stream()
    stream = cuda_streams(lane.device).capturing
    stream.wait_stream(lane)
    try:
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_STEPS):
                step()
            _refuse_host_reads(step)
            return _capture(step, stream)
    finally:
        lane.wait_stream(stream)


def _capture(step: Step, stream: torch.cuda.Stream) -> Step:
    graph = torch.cuda.CUDAGraph()
    try:
        with (
            _own_cublas_workspaces(),
            torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
        ):
            step()
    except Exception as error:
        # The random generator, and in torch 2.11 the allocator, never learn that it has ended.
        raise DeviceLost(f"a capture broke: {one_line(error.__context__ or error)}") from error
    return graph.replay


@contextmanager
def _own_cublas_workspaces() -> Iterator[None]:
    """Torch keeps them by stream, so graphs that replay side by side would write to the same one.

    Those made during a capture lie in that graph's own memory. Inductor's graphs do the same.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def _refuse_host_reads(step: Step) -> None:
    """Find the usual obstacle, such as `.item()`, without the cost of a broken capture."""
    with warnings.catch_warnings(action="ignore"):  # Torch announces this mode as a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
