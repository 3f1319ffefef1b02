"""Tensors in safetensors files."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

Tensors = dict[str, Tensor]
Value = TypeVar("Value")

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_HEADER_LENGTH_BYTES = 8


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        return cls(tensor.dtype, tuple(tensor.shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    return {dtype_name(dtype): dtype for dtype in DTYPES.values()}[name]


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Equal tensors give equal bytes."""
    plain, storages = {}, set()
    for name, tensor in tensors.items():
        # safetensors refuses tensors that share memory.
        storage = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.detach().to("cpu", copy=storage in storages).contiguous()
        storages.add(storage)
    path.touch()
    mode = path.stat().st_mode  # safetensors would leave the file readable by its owner alone.
    path.unlink()  # Replacing a file makes ext4 write the new one to disk at once.
    try:
        save_file(plain, path)
        path.chmod(mode)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def load_tensors(path: Path, device: torch.device | str = "cpu") -> Tensors:
    # Copied, because kernels round differently on the unaligned memory of a mapped file.
    return {name: mapped.to(device, copy=True) for name, mapped in load_file(path).items()}


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Value]) -> dict[str, Value]:
    """The inverse of `prefixed`, leaving out all other tensors."""
    start = f"{prefix}/"
    return {name[len(start) :]: value for name, value in tensors.items() if name.startswith(start)}


def mismatches(expected: Mapping[str, Spec], found: Mapping[str, Spec]) -> dict[str, str]:
    """A sentence for each tensor that differs in name, shape or dtype."""
    problems = {}
    for name, spec in expected.items():
        if name not in found:
            problems[name] = "is missing"
        elif found[name].shape != spec.shape:
            problems[name] = f"has shape {found[name].shape}, not {spec.shape}"
        elif found[name].dtype != spec.dtype:
            problems[name] = f"is {dtype_name(found[name].dtype)}, not {dtype_name(spec.dtype)}"
    problems |= {name[:200]: "is not in the model" for name in found if name not in expected}
    return {name: f"tensor {name!r} {problem}" for name, problem in problems.items()}


class TensorFile:
    """Reads flat slices of a file's tensors, keeping nothing open or mapped in between."""

    def __init__(self, path: Path) -> None:
        try:
            with safe_open(path, "numpy"):  # Checks the header against the file.
                pass
        except SafetensorError as error:
            raise ValueError(f"not a safetensors file ({error})") from error
        with path.open("rb") as file:
            length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
            file.seek(0)
            # Any tensors of the same specs make a file with this header, in the order of `specs`.
            self.header = file.read(_HEADER_LENGTH_BYTES + length)
        header = json.loads(self.header[_HEADER_LENGTH_BYTES:])
        header.pop("__metadata__", None)
        self.path = path
        self.specs: dict[str, Spec] = {}
        self._offsets: dict[str, int] = {}
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in DTYPES:
                raise ValueError(f"tensor {name!r:.200} has the unsupported dtype {entry['dtype']}")
            self.specs[name] = Spec(DTYPES[entry["dtype"]], tuple(entry["shape"]))
            self._offsets[name] = len(self.header) + entry["data_offsets"][0]

    def read(self, name: str, part: slice = slice(None)) -> Tensor:
        spec = self.specs[name]
        start, stop, _ = part.indices(spec.numel)
        values = torch.empty(stop - start, dtype=spec.dtype)
        with self.path.open("rb") as file:
            file.seek(self._offsets[name] + start * spec.dtype.itemsize)
            file.readinto(memory_of(values))
        return values


def memory_of(flat: Tensor) -> memoryview:
    return flat.view(torch.uint8).numpy().data


def peak(values: Tensor) -> float:
    """The largest magnitude among floating-point values, or NaN if there is one."""
    if not values.numel():
        return 0
    lowest, highest = (values.abs() if values.is_complex() else values).aminmax()
    return max(-lowest.item(), highest.item())  # Both are NaN, or neither.


def slices(numel: int, length: int) -> list[slice]:
    return [slice(start, start + length) for start in range(0, numel, length)]
