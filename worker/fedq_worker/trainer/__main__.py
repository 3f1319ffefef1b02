"""A trainer process. Its arguments are the worker's socket, then the worker's import path."""

import signal
import socket
import sys

from fedq_common.startup import quick_imports

with quick_imports():
    import torch._dynamo  # noqa: F401 (the first optimizer would import it)

    from fedq_worker.trainer.serve import serve

# A service manager signals every process at once; the worker decides when this one stops.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
serve(socket.socket(fileno=int(sys.argv[1])), own_process=True)
