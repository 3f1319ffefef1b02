"""What a model does in a trial, in a form small enough to keep and compare."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedq._models.borrowing import rewinding
from fedq._models.trials import Trial, leaves, run
from fedq_common.models import seed_globals, tolerating_one_value

_SAMPLE = 2**14
_TOLERANCE = 1e-4
_NOISE = 1e-6


class Sketch(NamedTuple):
    """Evenly spread elements of a tensor, and its norm to speak for the rest."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    sample: Tensor
    norm: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> "Sketch":
        flat = tensor.detach().to_dense().flatten()
        sample = flat[:: flat.numel() // _SAMPLE | 1].clone()
        norm = flat.norm() if flat.is_floating_point() else torch.zeros(())
        return cls(tuple(tensor.shape), tensor.dtype, sample, norm)

    def is_like(self, other: "Sketch") -> bool:
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            return False
        return _close(self.sample, other.sample) and _close(self.norm, other.norm)


# By a phrase that names each thing seen, such as "the gradient of fc.weight".
Observation = dict[str, Any]


def observe(model: nn.Module, trial: Trial) -> list[Observation]:
    """Outputs, gradients and the state dict after each of the trial's calls."""
    observations = []
    with rewinding(model):
        for seed, training in enumerate(trial.modes):
            model.train(training)
            seed_globals(seed)
            with tolerating_one_value(model), nullcontext() if trial.has_gradients else _scoring():
                output = run(model, trial.call)
                _backward(output)
            seen = observe_output(output)
            for name, tensor in model.state_dict(keep_vars=True).items():
                seen[f"the value of {name}"] = Sketch.of(tensor)
                if tensor.is_leaf and tensor.grad is not None:
                    seen[f"the gradient of {name}"] = Sketch.of(tensor.grad)
            model.zero_grad()
            observations.append(seen)
    return observations


def observe_output(output: Any) -> Observation:
    """Objects of other kinds, such as a cache, count only as being there."""
    return {f"the {name}": _comparable(leaf) for name, leaf in leaves(output)}


def first_difference(expected: Observation, found: Observation) -> str | None:
    for name in expected | found:
        if name not in expected or name not in found:
            return f"{name} is {'missing' if name in expected else 'new'}"
        ours, theirs = expected[name], found[name]
        are_tensors = isinstance(ours, Sketch) and isinstance(theirs, Sketch)
        if not (ours.is_like(theirs) if are_tensors else ours == theirs):
            return f"{name} differs"
    return None


@contextmanager
def _scoring() -> Iterator[None]:
    """Without attention's fast path, which leaves other values at padded positions."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _comparable(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return Sketch.of(leaf)
    return repr(leaf) if isinstance(leaf, int | float | str | None) else type(leaf).__name__


def _close(expected: Tensor, found: Tensor) -> bool:
    if not expected.numel() or not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(expected, found)
    scale = float(expected.abs().nan_to_num(posinf=0).max())
    tolerance = max(_TOLERANCE, 8 * torch.finfo(expected.dtype).eps)
    return torch.allclose(expected, found, 0, tolerance * scale + _NOISE, equal_nan=True)


def _backward(output: Any) -> None:
    """With random slopes: equal ones would vanish in a softmax or a normalisation."""
    generator = torch.Generator().manual_seed(0)
    ends = [leaf for _, leaf in leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]
    slopes = [
        torch.randn(end.shape, generator=generator).div(end.numel() ** 0.5).to(end) for end in ends
    ]
    if ends:
        torch.autograd.backward(ends, slopes)
