"""A stored graph, a site's state and its ledger, as an earlier release left them."""

import json
import shutil
import sys

import pytest
from opacus.accountants import PRVAccountant

from fedq._budget import budget
from fedq._run.command import run_job
from fedq._run.job_file import load_job
from fedq._run.local_cluster import ClusterSettings
from support.processes import TESTS

STORED = [TESTS / "fixtures" / "site-1"]


def epsilon_after(rounds):
    accountant = PRVAccountant()
    accountant.history = [(2.0, 4 / 16, 4 * rounds)]
    return accountant.get_epsilon(1e-3)


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
async def test_the_run_goes_on_and_the_ledger_remembers(tmp_path, monkeypatch, stored):
    monkeypatch.setitem(sys.modules, "model", None)
    del sys.modules["model"]
    copy = shutil.copytree(stored, tmp_path / "copy")
    job, site, out = copy / "job.toml", copy / "north" / "site.toml", copy / "out"
    assert f"epsilon {epsilon_after(2):.3g} spent" in budget(site)

    cluster = ClusterSettings(None, None, "cpu", "warning", (site,))
    await run_job(load_job(job, ["rounds=3"]), job, out, cluster)

    history = map(json.loads, (out / "history.jsonl").read_text().splitlines())
    assert [each["epsilon"] for each in history] == pytest.approx([*map(epsilon_after, (1, 2, 3))])
    assert f"epsilon {epsilon_after(3):.3g} spent" in budget(site)
