"""Setting a device up to give the same bits every time, and asking how it is."""

import gc
import os
import platform
import warnings

import torch

from fedq_common.errors import one_line
from fedq_common.memory import available_memory
from fedq_worker.trainer_protocol import GpuMemory

CPU = torch.device("cpu")


class DeviceLost(BaseException):
    """This process can no longer use its GPU.

    Not an Exception, so that no handler tidies up: freeing a tensor now could abort the process.
    """

    def __init__(self, reason: str, *, would_recur: bool = False) -> None:
        super().__init__(reason)
        self.would_recur = would_recur


def open_device(device: torch.device) -> torch.device:
    # cuBLAS reads this as it starts, and is not repeatable without it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # With the default of 8 queues, two of the lanes' and the transfers' streams would share one.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.allow_tf32 = False  # It would round float32 to 10 bits.
        _use_only_prebuilt_kernels()
        # Adam is capturable on purpose, although a few of its steps are eager.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
    # The first optimizer costs a second of imports, which no task should wait for.
    torch.optim.SGD([torch.zeros(1, device=device, requires_grad=True)]).zero_grad()
    return device


def _use_only_prebuilt_kernels() -> None:
    """Newer torch compiles a few kernels at first use, and fails where there is no C compiler."""
    if overrides := getattr(torch.backends, "python_native", None):
        for language in overrides.all_dsls:
            getattr(overrides, language).enabled = False


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu {platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def free_bytes(device: torch.device) -> int:
    """Counts what graphs hold between their steps too, so it is an upper bound."""
    if device.type != "cuda":
        return available_memory()
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def unreserved_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_bytes(device)


def held_bytes(device: torch.device) -> int:
    """What tensors and graphs hold on a GPU, once its work is done. Slow."""
    if device.type != "cuda":
        return 0
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def gpu_memory(device: torch.device) -> GpuMemory | None:
    """From torch's own books: it neither waits for the GPU nor disturbs a graph's capture."""
    if device.type != "cuda":
        return None
    books = torch.cuda.memory_stats_as_nested_dict(device)
    return GpuMemory(
        device=str(device),
        allocated=books["allocated_bytes"]["all"]["current"],
        reserved=books["reserved_bytes"]["all"]["current"],
        capacity=torch.cuda.get_device_properties(device).total_memory,
    )


def is_device_fault(error: Exception, device: torch.device) -> bool:
    """Whether it lies with the device or its memory, and not with the model or its input.

    A model can choose the text of an error, so that counts only where CUDA leaves no other way.
    """
    signs = ("out of memory", "CUDA error", "CUBLAS_STATUS", "CUDNN_STATUS", "cuDNN error")
    says_so = device.type == "cuda" and any(sign in str(error) for sign in signs)
    return isinstance(error, torch.OutOfMemoryError) or says_so


def seed_device(device: torch.device, seed: int) -> None:
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def require_alive(device: torch.device) -> None:
    """After some errors, CUDA refuses all further work from the process. Ask before freeing."""
    if device.type != "cuda":
        return
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        reason = one_line(error).partition("\n")[0]
        if is_assertion := "device-side assert" in reason:
            reason += (
                "; most likely an index, such as a token id, is out of range for the model, "
                "and with --device cpu the error shows the line"
            )
        raise DeviceLost(reason, would_recur=is_assertion) from error


def free_garbage(device: torch.device) -> None:
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
