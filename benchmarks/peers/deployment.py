"""The processes of a trial. They need no stopping: they end with its namespace."""

import os
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from peers.trial import Trial, TrialFailed

APPS = Path(__file__).resolve().parent / "apps"
_TICK_SECONDS = 0.02
_PATIENCE_SECONDS = 600


class Deployment:
    def __init__(self, trial: Trial, folder: Path) -> None:
        self.trial, self.folder = trial, folder
        self.on_tick: Callable[[], None] = lambda: None
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._environment = os.environ | {
            "PYTHONPATH": f"{APPS}{os.pathsep}{folder}",
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": str(folder),
            **dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"),
            "TRIAL_FOLDER": str(folder),
            "TRIAL_MODEL": trial.model,
            "TRIAL_CLIENTS": str(trial.clients),
            "TRIAL_ROUNDS": str(trial.rounds),
            "TRIAL_STEP": str(trial.step),
        }

    def activate(self, virtual_environment: Path, **variables: str) -> None:
        """For a peer, which also gets a home of its own to write its settings into."""
        path = f"{virtual_environment / 'bin'}{os.pathsep}{os.environ['PATH']}"
        self._environment |= {"PATH": path, "HOME": str(self.folder), **variables}

    def start(self, name: str, *command: str | Path, **variables: str) -> None:
        with (self.folder / "logs" / f"{name}.log").open("wb") as log:
            self.processes[name] = subprocess.Popen(
                command,
                cwd=self.folder,
                env=self._environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def family(self, name: str) -> list[psutil.Process]:
        """The process started under this name, and then its descendants."""
        if name not in self.processes or self.processes[name].poll() is not None:
            return []
        process = psutil.Process(self.processes[name].pid)
        return [process, *process.children(recursive=True)]

    def has_ended(self, name: str) -> bool:
        return self.processes[name].poll() == 0

    def wait_until(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            for name, process in self.processes.items():
                if process.poll() and not condition():
                    raise TrialFailed(f"{name} ended with status {process.returncode}")
            if time.monotonic() > deadline:
                raise TrialFailed(f"waited {_PATIENCE_SECONDS} s for {what}")
            self.on_tick()
            time.sleep(_TICK_SECONDS)

    def wait_for_port(self, port: int) -> None:
        def is_open() -> bool:
            with socket.socket() as knock:
                return not knock.connect_ex(("127.0.0.1", port))

        self.wait_until(is_open, f"a server on port {port}")
