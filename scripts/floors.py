"""Run some of the tests with the oldest release that pyproject.toml allows of each dependency.

PyTorch stays as it is installed, for its size. Arguments go to pytest, in place of those tests.
"""

import os
import sys
import tomllib

from environment import BIN, ROOT, become, install, run

# Between them they call into every dependency.
_TESTS = """
    formats/test_golden.py unit/common/test_packing.py data/test_images.py
    runs/test_complex_weights.py sites/test_state_store.py monitoring/test_report.py
    monitoring/test_workers.py::test_a_workers_metrics tables/test_preparing.py
""".split()  # noqa: SIM905

install("dev")
floors = BIN.parent / "floors"
dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
wanted = [each for each in dependencies if not each.startswith("torch")]
options = "--quiet", "--system-certs", "--resolution=lowest-direct", "--only-binary=:all:"
run("uv", "pip", "install", *options, f"--python={BIN / 'python'}", f"--target={floors}", *wanted)
os.environ["PYTHONPATH"] = str(floors)
become("pytest", "--quiet", *(sys.argv[1:] or (f"tests/{each}" for each in _TESTS)))
