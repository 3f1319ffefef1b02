"""Checks of each GPU, by starting a trainer on it as a worker would."""

import os
import shutil
from collections.abc import AsyncIterator

import torch

from fedq._doctor import benchmark
from fedq._doctor.findings import Finding, ok, problem, warning
from fedq_common.concurrency import in_thread
from fedq_common.errors import FedqError, InvalidInput, one_line
from fedq_common.files import scratch_folder
from fedq_worker.supervisor import Supervisor
from fedq_worker.tiers import highest_tier
from fedq_worker.trainer.pytorch.device_choice import choose_device, devices_for, versions
from fedq_worker.trainer_protocol import Setup

_WAY_TO_A_WORKING_GPU = (
    "stop what fills its memory, or install a driver and a build of torch that suit it; "
    "docs/gpu.md lists them"
)


async def examine_devices(choice: str, *, capture: bool, timed: bool) -> AsyncIterator[Finding]:
    """With `timed`, the first that works is also benchmarked."""
    try:
        devices = list(dict.fromkeys(devices_for(choice)))
    except InvalidInput as error:
        yield problem("GPU", str(error), _way_to_a_gpu())
        return
    working = []
    for device in devices:
        finding, used = (
            (_about_cpu(choice), "cpu") if device == "cpu" else await _try(device, capture)
        )
        yield finding
        working += [used] if used else []
    if timed and working:
        yield await in_thread(_benchmark, working[0], capture)


def _about_cpu(choice: str) -> Finding:
    if choice == "auto" and shutil.which("nvidia-smi"):
        found = f"there is an NVIDIA driver, but torch finds no GPU ({versions()})"
        return warning("GPU", found, _way_to_a_gpu())
    return ok("GPU", f"none is used; torch {torch.__version__} trains on the CPU")


def _way_to_a_gpu() -> str:
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built for the CPU; install a CUDA build"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}; unset it, or list a GPU there"
    return (
        f"see that `nvidia-smi` lists a GPU and a driver for CUDA {torch.version.cuda}; "
        "a container needs `--gpus all`"
    )


async def _try(choice: str, capture: bool) -> tuple[Finding, str | None]:
    """With the device that a worker would end up on."""
    with scratch_folder("fedq-doctor-") as scratch:
        tier = highest_tier(capture=capture, lanes=None)
        setup = Setup(
            device=choice, tier=tier, cache_bytes=0, scratch=str(scratch), log_level="error"
        )
        trainer = Supervisor(setup, in_process=False)
        try:
            found, memory = await trainer.ready(), trainer.memory
        except FedqError as error:
            return problem("GPU", str(error), _WAY_TO_A_WORKING_GPU), None
        finally:
            await trainer.stop()
    causes = "; ".join(trainer.failed_checks)
    if memory is None:
        return warning("GPU", f"the CPU is used, since {causes}", _WAY_TO_A_WORKING_GPU), "cpu"
    summary = (
        f"{memory.device}: {found.device}, {memory.capacity / 2**30:.0f} GiB, tier {found.tier}"
    )
    if causes:
        fix = "its results are right, but slower; try another driver or release of torch"
        return warning("GPU", f"{summary}, since {causes}", fix), memory.device
    return ok("GPU", summary), memory.device


def _benchmark(device: str, capture: bool) -> Finding:
    workload = benchmark.ON_THE_CPU if device == "cpu" else benchmark.ON_A_GPU
    try:
        result = benchmark.compare(workload, choose_device(device), capture=capture)
    except (FedqError, RuntimeError) as error:
        return problem("benchmark", one_line(error), "see that nothing else fills the device")
    found = (
        f"a round of {workload.clients} clients with {workload.examples} images each, on {device}: "
        f"fedq {result.fedq:.3f} s, the usual loop {result.usual:.3f} s, "
        f"so {result.usual / result.fedq:.1f} times as fast\n"
        f"the weights {'agree' if result.agrees else 'DISAGREE'}: "
        f"they differ by {result.gap:.1e} of the distance that a round moved them"
    )
    if result.agrees:
        return ok("benchmark", found)
    return problem("benchmark", found, "try --capture off, and do not train here until they agree")
