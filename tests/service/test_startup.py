import subprocess
import sys

import pytest

RACE = """
import sys
from concurrent.futures import ThreadPoolExecutor

import fedq._api.host
assert "torch._dynamo" in sys.modules, "its threads would race to import it"

from fedq_common.privacy.accounting import epsilon
from fedq_protos.privacy import Charge

with ThreadPoolExecutor(4) as threads:
    charges = [[Charge(noise=10, rate=1, steps=steps)] for steps in range(1, 5)]
    spent = list(threads.map(epsilon, charges, [1e-5] * 4))
assert 0 < spent[0] < spent[1] < spent[2] < spent[3]
"""


@pytest.mark.processes
def test_a_new_services_threads_can_all_start_accounting_at_once():
    subprocess.run([sys.executable, "-c", RACE], check=True)
