"""Install fedq and run its tests, which start a real RabbitMQ. Arguments go to pytest.

With --fast, only those that start no process, in about a minute.
"""

import sys

from environment import become, install, run

install("dev")
# Tests start many processes, and where Python writes no bytecode each would compile fedq again.
run("python", "-m", "compileall", "-q", "sdk", "coordinator", "worker", "common", "protos")
# Many tests wait on other processes, so three at once help even on a small machine.
at_once = "auto" if "--fast" in sys.argv else "3"
become("pytest", f"--numprocesses={at_once}", "--dist=loadgroup", *sys.argv[1:])
