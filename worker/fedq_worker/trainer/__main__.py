"""A trainer process. Its arguments are the worker's socket, then the worker's import path."""

import os
import signal
import socket
import sys

from fedq_worker.trainer.serve import serve

# A service manager signals every process at once; the worker decides when this one stops.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
serve(socket.socket(fileno=int(sys.argv[1])), when_orphaned=lambda: os._exit(0))
