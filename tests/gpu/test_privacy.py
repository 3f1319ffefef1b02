"""Under a privacy_limit, only a bad record is left out, and never with the whole task."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from structlog.testing import capture_logs
from torch import nn
from torch.testing import assert_close

from fedq._budget import budget
from fedq._worker import load_site
from fedq_common.errors import InvalidInput, RunFailed
from fedq_common.training.losses import objective
from fedq_worker.trainer.pytorch.device_choice import choose_device
from fedq_worker.trainer.pytorch.devices import open_device
from fedq_worker.trainer.pytorch.dp_sgd.per_record import PerRecordModel
from fedq_worker.trainer.pytorch.replica import Replica
from support.privacy import NOISY, QUIET
from support.sites import CLASSES, Site, SiteJob, write_table
from support.zoo import in_rehearsal

# A batch of all 24 records, so that with next to no noise two runs can be compared.
ONE_STEP = {"rounds": 1, "train": {"batch_size": 24, "optimizer": {"name": "sgd", "lr": 1}}}


def job_at_site(folder, factory, privacy=QUIET, **keys):
    folder.mkdir()
    site = Site(folder, "north", policy={"allow": [factory]})
    del site.pets["test"]
    site.pets |= {"classes": CLASSES} | keys
    job = SiteJob(folder / "job", [site.change()], privacy=privacy, **ONE_STEP)
    return site, job.change(model={"factory": factory, "form": "recipe"})


@pytest.fixture
def any_cost_fits(monkeypatch):
    """The accountant cannot price a noise of next to nothing."""
    monkeypatch.setattr("fedq_common.privacy.ledger.epsilon", lambda *_, **__: 0.5)


@pytest.mark.parametrize(
    ("factory", "kind"),
    [("support.zoo:Unpooling", "cpu"), ("support.gpu_models:pools_adaptively", "cuda")],
)
async def test_an_operator_that_is_not_deterministic_drops_no_record(
    tmp_path, gpu, any_cost_fits, factory, kind
):
    _, free = job_at_site(tmp_path / "free", factory)
    _, limited = job_at_site(
        tmp_path / "limited", factory, privacy_limit=1, privacy_allows_gpu=True
    )

    with capture_logs() as logs:
        await limited.run(device=kind)

    assert not [line for line in logs if line["log_level"] == "warning"]
    assert_close(limited.weights, (await free.run()).weights, atol=1e-4, rtol=0)


async def test_a_model_that_fails_on_every_record_is_refused_at_no_cost(tmp_path, monkeypatch):
    def failing(*args, output=PerRecordModel._output):
        if not in_rehearsal():
            raise RuntimeError("a library is missing here")
        return output(*args)

    monkeypatch.setattr(PerRecordModel, "_output", failing)
    site, job = job_at_site(tmp_path / "it", "support.zoo:Unpooling", NOISY, privacy_limit=8.0)

    with pytest.raises(RunFailed, match="fails here even on made-up records"):
        await job.run()

    assert budget(site.file).startswith("pets: epsilon 0 spent, 8 left")


@pytest.mark.parametrize(
    "message", ["CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"]
)
def test_a_fault_of_a_gpu_is_no_bad_record_but_on_the_cpu_no_model_can_feign_one(device, message):
    def fail(*_):
        raise RuntimeError(message)

    (model := nn.Linear(6, 3)).register_forward_hook(fail)
    replica = Replica(model, objective("cross_entropy"), open_device(choose_device(device)))
    batch = {"x": torch.ones(2, 6, device=device), "y": torch.zeros(2, device=device).long()}

    with pytest.raises(RuntimeError, match=message) if device == "cuda" else nullcontext():
        assert list(PerRecordModel(replica, lambda: None, tolerant=True).gradients(batch)) == []


async def test_a_bad_index_under_a_limit_is_left_out_because_the_cpu_trains(tmp_path, gpu):
    site, job = job_at_site(tmp_path / "it", "support.gpu_models:LooksUp", NOISY, privacy_limit=8.0)
    x, y = site.train
    write_table(site.folder / "train.csv", np.vstack([x[1:], np.full(6, 99)]), y)

    with capture_logs() as logs:
        await job.run(device=gpu)

    assert [line["event"] for line in logs if line["log_level"] == "warning"] == [
        "data with a privacy_limit is trained and scored on the CPU",
        "leaving out records that the model fails on",
    ]


def test_allowing_the_gpu_needs_a_limit(tmp_path):
    site, _ = job_at_site(tmp_path / "it", "support.zoo:mlp", privacy_allows_gpu=True)

    with pytest.raises(InvalidInput, match="for a dataset with a `privacy_limit`"):
        load_site(site.file)
