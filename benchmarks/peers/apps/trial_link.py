"""What a peer's processes are told about their trial, and how they report its rounds."""

import json
import os
import time
from pathlib import Path

FOLDER = Path(os.environ["TRIAL_FOLDER"])
MODEL = os.environ["TRIAL_MODEL"]
CLIENTS = int(os.environ["TRIAL_CLIENTS"])
ROUNDS = int(os.environ["TRIAL_ROUNDS"])
STEP = float(os.environ["TRIAL_STEP"])


class Stopwatch:
    """Writes a history like fedq's: for each round, the seconds since the last one ended."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def end_round(self) -> None:
        before, self._last = self._last, time.monotonic()
        with (FOLDER / "out" / "history.jsonl").open("a") as history:
            print(json.dumps({"seconds": self._last - before}), file=history)
