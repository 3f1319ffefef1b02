import re
import subprocess
import sys

import pytest

from fedq_common.errors import InvalidInput, RunFailed
from support.jobs import PulledJob
from support.processes import TESTS


async def test_the_recipe_in_the_docs_installs_and_trains(tmp_path, url, fleet):
    page = (TESTS.parent / "docs" / "custom-strategy.md").read_text()
    source, table, project = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    (package := tmp_path / "package").mkdir()
    for content in (source, project):
        (package / content.splitlines()[0].removeprefix("# ")).write_text(content)
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "-t", site, package], check=True)
    job = PulledJob(tmp_path, [[5, -1] * 500], rounds=2)
    job.file.write_text(job.file.read_text() + table.replace("sign_strategy:SignSgd", "sign_sgd"))
    installed = {"PYTHONPATH": f"{TESTS}:{site}"}

    fleet.worker(url, **installed)
    await fleet.run(job, "--broker", url, **installed).succeeds()

    # Sending [3, -3] leaves [2, 2]. Then [7, 1] is sent as [4, 4].
    assert job.values == pytest.approx([3 / 1.01 + 4 / 1.02, -3 / 1.01 + 4 / 1.02] * 500)
    assert job.history[0]["bytes_up"] < 1000 / 8 + 120


FAULTY = """
from fedq.strategies import Strategy
from support.zoo import in_rehearsal

class Unfinished(Strategy):
    def local_update(self, client):
        client.train()
        return client.change

class Raising(Unfinished):
    def server_update(self, server, combined):
        return 1 / 0

class Forgetful(Unfinished):
    def server_update(self, server, combined):
        return {}

class Reshaping(Forgetful):
    def local_update(self, client):
        return {name: value[:1] for name, value in client.change.items()}

def later(faulty):
    class Later(faulty):
        def local_update(self, client):
            return (Unfinished if in_rehearsal() else faulty).local_update(self, client)

        def server_update(self, server, combined):
            return combined if in_rehearsal() else super().server_update(server, combined)

    return Later

Raises, Forgets, Reshapes = map(later, [Raising, Forgetful, Reshaping])
"""


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("Unfinished", InvalidInput, "must define server_update"),
        ("Missing", InvalidInput, "cannot load the strategy 'Missing': AttributeError"),
        ("__name__", InvalidInput, "not a subclass"),
        ("Raising", InvalidInput, r"strategy Raising fails: ZeroDivisionError.*faulty\.py"),
        ("Forgetful", InvalidInput, r"new weights, tensor 'weights\.0' is missing"),
        ("Reshaping", InvalidInput, r"upload, tensor 'weights\.0' has shape \(1,\), not"),
        ("Raises", RunFailed, r"(?s)in the strategy:.*faulty\.py.*ZeroDivisionError"),
        ("Forgets", RunFailed, r"new weights, tensor 'weights\.0' is missing"),
        ("Reshapes", RunFailed, r"client 0: tensor 'weights\.0' has shape \(1,\), not \(2,\)"),
    ],
)
async def test_a_faulty_plug_in_is_explained(tmp_path, name, error, message):
    (tmp_path / "faulty.py").write_text(FAULTY)
    (info := tmp_path / "faulty-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[fedq.strategies]\n{name} = faulty:{name}\n")

    with pytest.raises(error, match=message):
        await PulledJob(tmp_path, [[1, 2]], strategy=name).run()
