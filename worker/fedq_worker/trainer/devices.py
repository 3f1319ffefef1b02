"""Choosing a device, and setting it up to give the same bits every time."""

import gc
import os
import platform
import warnings

import psutil
import torch

from fedq_common.errors import InvalidInput
from fedq_worker.orders import GpuMemory


def choose_device(choice: str) -> torch.device:
    if choice == "auto":
        choice = "cuda" if torch.cuda.is_available() else "cpu"
    if choice == "cpu":
        return torch.device("cpu")
    index, count = int(choice.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise InvalidInput(
            f"--device {choice} was asked for, but torch {torch.__version__} finds "
            f"{count or 'no'} CUDA GPU here; use --device cpu or --device auto"
        )
    return torch.device("cuda", index)


def names_several(choice: str) -> bool:
    return choice == "all" or "," in choice


def devices_for(choice: str) -> list[str]:
    """Those over which a command spreads its workers."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if choice == "all" and not gpus:
        raise InvalidInput(
            f"--device all starts a worker on each CUDA GPU, but torch {torch.__version__} "
            "finds none here; use --device cpu or --device auto"
        )
    if choice == "all":
        return gpus
    chosen = [str(choose_device(each)) for each in choice.split(",")]
    if choice in ("auto", "cuda") and chosen != ["cpu"] and len(gpus) > 1:
        # Another kind of GPU would give other bits.
        return [
            gpu for gpu in gpus if describe(torch.device(gpu)) == describe(torch.device(gpus[0]))
        ]
    return chosen


def require_lanes(device: torch.device, lanes: int | None) -> None:
    if device.type != "cuda" and (lanes or 1) > 1:
        raise InvalidInput(
            f"--lanes {lanes} needs a GPU, and this worker trains on the CPU; "
            "there, start more workers instead"
        )


def open_device(choice: str) -> torch.device:
    # cuBLAS reads this as it starts, and is not repeatable without it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # With the default of 8 queues, two of the lanes' and the transfers' streams would share one.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    device = choose_device(choice)
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = False
        # Adam is capturable on purpose, although a few of its steps are eager.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
    # The first optimizer costs a second of imports, which no task should wait for.
    torch.optim.SGD([torch.zeros(1, device=device, requires_grad=True)]).zero_grad()
    return device


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu {platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def free_bytes(device: torch.device) -> int:
    """Counts what graphs hold between their steps too, so it is an upper bound."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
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


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only torch's own allocator raises OutOfMemoryError."""
    signs = ("out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def seed_device(device: torch.device, seed: int) -> None:
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def recover(device: torch.device) -> bool:
    """Free what a failed task left. False after an error that CUDA keeps for the process."""
    if device.type == "cuda":
        gc.collect()
        try:
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
        except RuntimeError:
            return False
    return True
