"""Install fedq and run its tests, which start a real RabbitMQ. Arguments go to pytest."""

import sys

from environment import become, install

install("dev")
# Many tests wait on other processes, so three at once help even on a small machine.
become("pytest", "--numprocesses=3", "--dist=worksteal", *sys.argv[1:])
