"""Write the lock files from pyproject.toml. Arguments go to `uv pip compile`.

A release that is already locked stays, unless you give --upgrade or --upgrade-package NAME.
"""

import hashlib
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

from environment import BIN, LOCK, ROOT, install

_PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
_PROJECT = _PYPROJECT["project"]
_EXTRAS = [each for extra in _PROJECT["optional-dependencies"].values() for each in extra]
# Hatchling asks for this only once it builds an editable install.
_BUILDING = [*_PYPROJECT["build-system"]["requires"], "editables"]


@dataclass(frozen=True)
class Lock:
    path: Path
    requirements: list[str]
    options: list[str]

    @property
    def header(self) -> str:
        """It changes with anything that the file was resolved from."""
        given = sorted([*self.requirements, _PROJECT["requires-python"]])
        digest = hashlib.sha256("\n".join(given).encode()).hexdigest()[:16]
        return f"# Written by `python3 scripts/lock.py`, for the requirements {digest}.\n"

    def write(self, *arguments: str) -> None:
        oldest = _PROJECT["requires-python"].removeprefix(">=")
        scope = ["--universal", f"--python-version={oldest}", *self.options]
        output = [f"--output-file={self.path}", "--no-header", "--no-annotate", "--quiet"]
        command = [str(BIN / "uv"), "pip", "compile", "-", "--system-certs", *scope, *output]
        wanted = "\n".join(self.requirements).encode()
        if status := subprocess.run([*command, *arguments], input=wanted).returncode:
            sys.exit(status)
        self.path.write_text(self.header + self.path.read_text())


CURRENT = Lock(
    LOCK,
    [*_PROJECT["dependencies"], *(e for e in _EXTRAS if not e.startswith("fedq[")), *_BUILDING],
    [],
)
# PyTorch is left out for its size.
FLOORS = Lock(
    ROOT / "scripts/floors.txt",
    [each for each in _PROJECT["dependencies"] if not each.startswith("torch")],
    ["--resolution=lowest-direct", "--only-binary=:all:"],
)

if __name__ == "__main__":
    if not (BIN / "uv").exists():
        install("dev")
    for lock in (CURRENT, FLOORS):
        lock.write(*sys.argv[1:])
