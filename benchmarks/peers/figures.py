"""What a set of trials shows, and fedq's targets."""

import os
import platform
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, Literal, NamedTuple

import psutil

from peers.flower_side import FLOWER
from peers.nvflare_side import NVFLARE
from peers.systems import FLOOR, PEERS
from peers.trial import Measurement, Trial

# A server's idle memory is its median with this model, when all is imported and connected.
IDLE_MODEL = "tiny"
MEMORY_TARGET = 4  # Model sizes above idle


class Target(NamedTuple):
    system: str
    model: str
    times_faster: float
    rivals: tuple[str, ...] = tuple(PEERS)  # The fastest of them counts.


TARGETS = [
    Target("fedq", "tiny", 20, rivals=("nvflare",)),
    Target("fedq", "resnet18", 2.5),
    Target("fedq", "vgg11", 2),
    Target("fedq-store", "vgg11", 5),
    *(Target("fedq", model, 1 / 1.3, rivals=(FLOOR,)) for model in ("resnet18", "vgg11")),
]


@dataclass
class Figures:
    planned: list[Trial]
    model_bytes: dict[str, int]
    measured: dict[Trial, Measurement] = field(default_factory=dict)
    failed: dict[Trial, str] = field(default_factory=dict)

    def find(self, system: str, model: str) -> Trial | None:
        """The first such trial that succeeded."""
        return next((t for t in self.measured if (t.system, t.model) == (system, model)), None)

    def size_of(self, model: str) -> str:
        megabytes = self.model_bytes[model] / 1e6
        return f"{megabytes:.{0 if megabytes >= 10 else 1}f} MB"

    def seconds(self, trial: Trial) -> float | None:
        return self.measured[trial].seconds if trial in self.measured else None

    def model_sizes(
        self,
        trial: Trial,
        group: Literal["server", "broker"] = "server",
        *,
        after_round_1: bool = False,
    ) -> float | None:
        """The peak memory above idle."""
        idle = self.find(trial.system, IDLE_MODEL)
        if trial not in self.measured or not idle or trial.model == IDLE_MODEL:
            return None
        busy, rest = (getattr(self.measured[each], group) for each in (trial, idle))
        peak = busy.peak_after_round_1 if after_round_1 else busy.peak
        return (peak - rest.median_after_round_1) / self.model_bytes[trial.model]

    def lead(self, target: Target) -> tuple[float, str] | None:
        """How many times faster than the fastest rival that ran, and which that is."""
        ours = self.find(target.system, target.model)
        rivals = [trial for name in target.rivals if (trial := self.find(name, target.model))]
        if not ours or not rivals:
            return None
        rival = min(rivals, key=lambda trial: self.measured[trial].seconds)
        return self.measured[rival].seconds / self.measured[ours].seconds, rival.system

    def as_json(self) -> dict[str, Any]:
        return {
            "machine": {
                "platform": platform.platform(),
                "cores": len(os.sched_getaffinity(0)),
                "memory_bytes": psutil.virtual_memory().total,
            },
            "versions": {
                "python": platform.python_version(),
                **{name: version(name) for name in ("fedq", "torch")},
                **{peer.package: peer.version for peer in (FLOWER, NVFLARE)},
            },
            "model_bytes": self.model_bytes,
            "trials": [
                trial.model_dump()
                | {"seconds": result.seconds, "server_model_sizes": self.model_sizes(trial)}
                | result.model_dump()
                for trial, result in self.measured.items()
            ],
            "failed": {str(trial): why for trial, why in self.failed.items()},
            "targets": [
                target._asdict() | {"measured": lead[0], "against": lead[1]}
                for target in TARGETS
                if (lead := self.lead(target))
            ],
        }
