"""Running a trial in isolation, and checking that the system did the work."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from shutil import rmtree

import numpy as np
from numpy.typing import ArrayLike

from peers.apps import workload
from peers.isolation import isolated
from peers.systems import DRIVERS
from peers.trial import Measurement, Trial, TrialFailed, history_file


class Start:
    """A model's first weights, in a file for the systems that have no torch to build them."""

    def __init__(self, name: str, scratch: Path) -> None:
        model = workload.build(name)
        weights = {key: tensor.numpy() for key, tensor in model.state_dict().items()}
        self.file = scratch / f"{name}.npz"
        self.size = sum(array.nbytes for array in weights.values())
        self._parameters = [key for key, _ in model.named_parameters()]
        np.savez(self.file, **weights)

    def check(self, final: Mapping[str, ArrayLike], added: float) -> float:
        """Returns the largest error."""
        errors = []
        with np.load(self.file) as first:
            for key in self._parameters:
                expected, found = first[key].astype("f8") + added, np.asarray(final.get(key, []))
                if found.shape != expected.shape or not np.allclose(found, expected, atol=1e-4):
                    raise TrialFailed(f"the final {key} is not the first plus {added:g}")
                errors.append(np.abs(found - expected).max())
        return float(max(errors))


def run(trial: Trial, start: Start, scratch: Path, logs: Path) -> Measurement:
    rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True)
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        history_file(folder).parent.mkdir()
        (folder / "logs").symlink_to(logs)
        (folder / "first.npz").symlink_to(start.file)
        observer = subprocess.run(
            isolated(sys.executable, "-m", "peers.observer", name, trial.model_dump_json()),
            cwd=Path(__file__).resolve().parents[1],
            capture_output=True,
            text=True,
        )
        if observer.returncode:
            raise TrialFailed(observer.stderr.strip())
        system = DRIVERS[trial.system]
        error = start.check(system.final_weights(folder), trial.rounds * trial.step * system.step)
        bytes_up = json.loads(history_file(folder).read_text().splitlines()[-1]).get("bytes_up")
    found = {"error": error, "bytes_up": bytes_up}
    return Measurement.model_validate_json(observer.stdout).model_copy(update=found)
