"""train.precision and train.channels_last, against the same in plain PyTorch."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from structlog.testing import capture_logs
from torch.nn.functional import cross_entropy

from fedq_common.errors import RunFailed
from fedq_protos.job import TrainSettings
from fedq_worker.trainer import executor
from support import oracle, pictures
from support.jobs import Job
from support.learning import assert_same_bits

BOTH = {"precision": "bf16", "channels_last": True}
MOMENTUM = {"name": "sgd", "lr": 0.1, "momentum": 0.9}


def images(rows, seed):
    x = np.random.default_rng(seed).normal(size=(rows, 3, 4, 4)).astype(np.float32)
    return x, x.mean((2, 3)).argmax(1)


def image_job(folder, options, factory="convolutional", form=None, clients=1):
    job = Job(folder, [1] * clients, rounds=1, data={"test": "test.npz"}, train=options)
    for number in range(clients):
        job.save(f"{number}.npz", *images(32, number))  # A power of two, so its mean is exact.
    job.save("test.npz", *images(8, 99))
    model = {"factory": f"support.pictures:{factory}"} | ({"form": form} if form else {})
    return job.change(model=model, train={"optimizer": MOMENTUM})


def plainly(model, precision="fp32", channels_last=False):
    """The weights after an epoch, and the test loss."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    autocast = partial(torch.autocast, "cpu", torch.bfloat16, enabled=precision == "bf16")
    model = copy.deepcopy(model).to(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x, y in zip(*(torch.tensor(each).split(8) for each in images(32, 0)), strict=True):
        optimizer.zero_grad()
        with autocast():
            loss = cross_entropy(model(x.to(memory_format=layout)), y)
        loss.backward()
        optimizer.step()
    x, y = map(torch.tensor, images(8, 99))
    with torch.no_grad(), autocast():
        loss = cross_entropy(model.eval()(x.to(memory_format=layout)), y)
    return dict(model.state_dict()), loss.item()


@pytest.mark.parametrize(
    ("options", "form"),
    [
        ({"precision": "bf16"}, "recipe"),
        ({"channels_last": True}, "recipe"),
        (BOTH, "graph"),
        (BOTH, "code"),
    ],
    ids=str,
)
async def test_training_and_scores_have_the_bits_of_plain_pytorch(tmp_path, options, form):
    job = image_job(tmp_path, options, form=form)
    model = oracle.start_from(job, pictures.convolutional())

    await job.run()

    weights, loss = plainly(model, **options)
    assert_same_bits(job.weights, weights)
    assert job.history[0]["test_loss"] == loss
    assert not weights["0.weight"].equal(plainly(model)[0]["0.weight"])


async def test_grouping_changes_no_bit_of_a_strategy_with_state(tmp_path, device):
    def job(name):
        return image_job(tmp_path / name, BOTH, clients=4).change(rounds=2, strategy="scaffold")

    with capture_logs() as logs:
        singly = await job("singly").run("round.clients_per_task=1", device=device)
        grouped = await job("grouped").run("round.clients_per_task=4", device=device)

    assert not [line for line in logs if line["log_level"] == "warning"]
    assert singly.bits == grouped.bits


async def test_an_option_that_cannot_be_honoured_is_refused(tmp_path, refusal):
    private = ["privacy.noise_multiplier=1.0", "privacy.max_grad_norm=1.0"]
    flat, halved = Job(tmp_path / "flat"), Job(tmp_path / "halved", factory="half_precision")

    assert "no weight or input has four axes" in await refusal(flat, "train.channels_last=true")
    assert "float32 weights" in await refusal(halved, "train.precision=bf16")
    assert "remove train.precision" in await refusal(flat, "train.precision=bf16", *private)
    viewing = image_job(tmp_path / "viewing", BOTH, "Viewing")
    assert "fails with train.channels_last: RuntimeError: view" in await refusal(viewing)
    recasting = image_job(tmp_path / "recasting", {"precision": "bf16"}, "Recasting", "graph")
    assert "as a graph: with train.precision" in await refusal(recasting)
    await flat.run()
    assert "precision was 'fp32', now 'bf16'" in await refusal(flat, "train.precision=bf16")


async def test_a_worker_that_lacks_them_refuses_the_task(tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "ABILITIES", executor.ABILITIES - {"bf16", "channels_last"})

    with pytest.raises(RunFailed, match="too old for: bf16, channels_last"):
        await image_job(tmp_path, BOTH).run()


def test_settings_that_do_not_use_them_are_stored_as_before():
    assert not BOTH.keys() & TrainSettings(precision="fp32").model_dump().keys()
    assert BOTH.items() <= TrainSettings(**BOTH).model_dump().items()
