"""The checkout's own virtual environment, made on first use with nothing but Python."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BIN = ROOT / ".venv" / "bin"
LOCK = ROOT / "constraints.txt"


def install(extra: str, *, locked: bool = False) -> None:
    """Install fedq with an extra, unless that was done for this very pyproject.toml.

    Without the lock, pip is free to choose releases that this Python and platform have.
    """
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("fedq needs Python 3.11 or newer")
    stamp = BIN.parent / f"installed-{extra}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if locked:
        # As variables, these also reach the environment in which pip builds fedq.
        os.environ.update(PIP_CONSTRAINT=LOCK.as_uri(), PIP_BUILD_CONSTRAINT=LOCK.as_uri())
    elif stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing fedq into {BIN.parent}. PyTorch takes a few minutes.", flush=True)
    if not (BIN / "pip").exists():
        venv.create(BIN.parent, with_pip=True)
    run("python", "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]")
    stamp.write_text(wanted)


def run(program: str, *arguments: str) -> None:
    if status := subprocess.call([BIN / program, *arguments], cwd=ROOT):
        sys.exit(status)


def become(program: str, *arguments: str) -> None:
    """Replace this process, so that Ctrl-C and the exit status are the program's own."""
    os.chdir(ROOT)
    os.execv(BIN / program, [str(BIN / program), *arguments])
