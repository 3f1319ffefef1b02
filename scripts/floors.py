"""Run some of the tests with the oldest release that pyproject.toml allows of each dependency.

PyTorch stays as it is installed, for its size. Arguments go to pytest, in place of those tests.
"""

import os
import sys

from environment import BIN, become, install, run
from lock import FLOORS

# Reading, storing, showing and a whole command, in about half a minute.
_TESTS = """
    formats/test_golden.py data/test_images.py runs/test_complex_weights.py
    sites/test_state_store.py tables/test_preparing.py
    monitoring/test_workers.py::test_several_workers_are_ready_only_together
    monitoring/test_runs.py::test_a_crowded_page_stays_small_and_draws_a_history_once
    runs/test_command_line.py::test_a_terminal_shows_a_progress_bar_and_then_a_summary
""".split()  # noqa: SIM905

install("dev")
floors = BIN.parent / "floors"
places = f"--python={BIN / 'python'}", f"--target={floors}"
run("uv", "pip", "sync", "--quiet", "--system-certs", *places, str(FLOORS.path))
# A newer release's plugin for pytest may not be in the oldest.
os.environ |= {"PYTHONPATH": str(floors), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
plugins = "-ppytest_asyncio.plugin", "-ppytest_timeout", "-pxdist.plugin"
become(
    "pytest",
    "--quiet",
    "-Werror:Pydantic serializer",
    *plugins,
    *(sys.argv[1:] or (f"tests/{each}" for each in _TESTS)),
)
