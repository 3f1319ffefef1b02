import signal
import sys

from support.processes import until

STUCK = """
import threading
from fedq._cli import base
from fedq_common.concurrency import in_thread

def hang():
    print("stuck", flush=True)
    threading.Event().wait()

base.CLEAN_STOP_SECONDS = 0.5
base.execute(in_thread(hang), base.Level.info)
"""


async def test_sigterm_ends_a_command_whose_thread_never_returns(fleet):
    command = fleet.start("stuck", program=[sys.executable, "-c", STUCK])
    await until(lambda: command.stdout)

    command.signal(signal.SIGTERM)

    assert await command.status() == 128 + signal.SIGTERM
