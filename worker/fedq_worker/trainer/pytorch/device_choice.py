"""From a --device option to the devices that it means here."""

import subprocess
from contextlib import suppress

import torch

from fedq_common.errors import InvalidInput
from fedq_worker.trainer.pytorch.devices import CPU, describe


def choose_device(choice: str) -> torch.device:
    """A GPU that is listed may still be unusable. Only the self-check can tell."""
    kind, _, number = choice.partition(":")
    index = int(number or 0)
    if kind != "cpu" and index < torch.cuda.device_count():
        return torch.device("cuda", index)
    if kind == "cuda":
        raise _too_few(f"--device {choice} was asked for", torch.cuda.device_count())
    return CPU


def names_several(choice: str) -> bool:
    return choice == "all" or "," in choice


def devices_for(choice: str) -> list[str]:
    """Those over which a command spreads its workers. `auto:N` may still end on the CPU."""
    if choice == "all":
        if not (count := torch.cuda.device_count()):
            raise _too_few("--device all starts a worker on each CUDA GPU", count)
        return [f"cuda:{index}" for index in range(count)]
    if choice in ("auto", "cuda") and choose_device(choice) != CPU:
        return [f"{choice}:{index}" for index in _gpus_like_the_first()]
    return [each if choose_device(each) != CPU else "cpu" for each in choice.split(",")]


def _gpus_like_the_first() -> list[int]:
    """Another kind of GPU would give other bits."""
    if (count := torch.cuda.device_count()) == 1:
        return [0]
    try:
        names = [describe(torch.device("cuda", index)) for index in range(count)]
    except RuntimeError:  # CUDA does not start, and the first one's trainer will say why.
        return [0]
    return [index for index, name in enumerate(names) if name == names[0]]


def require_lanes(device: torch.device, lanes: int | None) -> None:
    if device.type != "cuda" and (lanes or 1) > 1:
        raise InvalidInput(
            f"--lanes {lanes} needs a GPU, and this worker trains on the CPU; "
            "there, start more workers instead"
        )


def _too_few(wish: str, count: int) -> InvalidInput:
    return InvalidInput(
        f"{wish}, but torch finds {count or 'no'} CUDA GPU here ({versions()}); "
        "use --device cpu or --device auto"
    )


def versions() -> str:
    """All that must suit each other for CUDA to work, found without starting it."""
    build = "the CPU"
    if torch.version.cuda:
        architectures = torch._C._cuda_getArchFlags()
        build = f"CUDA {torch.version.cuda} and {architectures}"
    return f"torch {torch.__version__} is built for {build}; {_drivers_view()}"


def _drivers_view() -> str:
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        listed = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
        gpus = [line.rsplit(", ", 2) for line in dict.fromkeys(listed.stdout.splitlines())]
        found = [f"{name} (sm_{sm.replace('.', '')}, driver {driver})" for name, sm, driver in gpus]
        return f"nvidia-smi lists {' and '.join(found) or 'no GPU'}"
    return "nvidia-smi is missing or reaches no driver"
