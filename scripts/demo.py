"""Install fedq and train the digits example. Arguments go to `fedq run`."""

import sys

from environment import become, install, run

install("examples,privacy")
run("python", "examples/digits/prepare.py")
become("fedq", "run", "examples/digits/job.toml", *sys.argv[1:])
