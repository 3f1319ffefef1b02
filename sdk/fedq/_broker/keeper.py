"""Runs epmd and RabbitMQ until its standard input closes, as it does however the parent ends.

Started as a script in a session of its own, with the two programs as its arguments.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

_STOP_SECONDS = 10


def keep(epmd: str, server: str) -> None:
    port_mapper = subprocess.Popen([epmd], stdin=subprocess.DEVNULL)
    node = subprocess.Popen([server], stdin=subprocess.DEVNULL)
    ended = threading.Event()

    def end_after(wait: Callable[[], object]) -> None:
        wait()
        ended.set()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: ended.set())
    for wait in (node.wait, lambda: os.read(0, 1)):
        threading.Thread(target=end_after, args=[wait], daemon=True).start()
    ended.wait()
    for process in (node, port_mapper):
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    os.killpg(0, signal.SIGKILL)  # Whatever is left, and this process.


if __name__ == "__main__":
    keep(*sys.argv[1:])
