"""Every strategy trains as it did at 017b84e."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from fedq._budget import budget
from fedq._run.command import run_job
from fedq._run.job_file import load_job
from fedq._run.local_cluster import ClusterSettings
from fedq_common.tensors import under
from formats.job.variants import JOB, VARIANTS
from support.processes import TESTS

WEIGHTS = load_file(TESTS / "formats" / "version-1" / "weights.safetensors")


@pytest.mark.parametrize("name", VARIANTS)
async def test_it_ends_with_the_recorded_weights(tmp_path, name):
    """Nearly, since processors round differently. test_released_code.py compares every bit."""
    await run_job(
        load_job(JOB, VARIANTS[name]), JOB, tmp_path, ClusterSettings(None, None, "cpu", "")
    )

    history = map(json.loads, (tmp_path / "history.jsonl").read_text().splitlines())
    losses = {"test_loss": torch.tensor([each["test_loss"] for each in history])}
    found = load_file(tmp_path / "model.safetensors") | losses
    assert_close(found, under(name, WEIGHTS), atol=1e-4, rtol=1e-4)


async def test_a_release_that_was_never_committed_is_replayed_for_free(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "model", None)
    del sys.modules["model"]
    copy = shutil.copytree(TESTS / "fixtures" / "site-1-uncommitted", tmp_path / "copy")
    job, site, out = copy / "job.toml", copy / "north" / "site.toml", copy / "out"
    before = budget(site)

    await run_job(load_job(job, []), job, out, ClusterSettings(None, None, "cpu", "", (site,)))

    assert budget(site) == before
    # Its noise was secret, so only the stored result can give these.
    assert_close(load_file(out / "model.safetensors"), load_file(copy / "after-2.safetensors"))
