"""Optimizer settings. Each has the defaults and the update rule of its namesake in torch.optim."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class SGD:
    """Stochastic gradient descent, as torch.optim.SGD."""

    lr: float
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True)
class Adam:
    """As torch.optim.Adam: weight decay is added to the gradient."""

    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False


@dataclass(frozen=True)
class AdamW:
    """As torch.optim.AdamW: weight decay is applied to the weights."""

    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    amsgrad: bool = False


Optimizer = SGD | Adam | AdamW
NAMES: dict[type, str] = {SGD: "SGD", Adam: "Adam", AdamW: "AdamW"}


def as_table(optimizer: Optimizer) -> dict[str, Any]:
    """As a job file would give it."""
    settings = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(optimizer).items()}
    return {"name": NAMES[type(optimizer)].lower(), **settings}
