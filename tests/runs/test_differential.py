"""Awkward models, composed at random, train as plain PyTorch trains them or are refused."""

import threading

import pytest
import torch

from fedq_common.errors import InvalidInput
from fedq_worker.trainer.executor import Executor
from fedq_worker.trainer.pytorch.dp_sgd import gradients
from support.awkward.cases import NO_CLIPPING, OPTIMIZERS, Case
from support.awkward.models import TASKS
from support.awkward.plain import PlainRun
from support.awkward.registry import LAYERS
from support.oracle import start_from

pytestmark = pytest.mark.filterwarnings("ignore")

QUICK = range(2 * len(LAYERS))
AT_LENGTH = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(len(QUICK), 3000)]

PLAIN = Case([], "logits", "recipe", "fed_avg_w", OPTIMIZERS[2], False, [3, 4, 6], None, 1)
PRIVATE = PLAIN._replace(max_grad_norm=NO_CLIPPING)
FOUND = [
    PLAIN._replace(layers=["spectral_norm_by_hook"], form="graph"),
    PLAIN._replace(layers=["spectral_norm_by_hook"], form="code"),
    PLAIN._replace(layers=["InPlace", "plain", "InPlace"], form="graph"),
    PRIVATE._replace(layers=["Freezing"]),
    PRIVATE._replace(layers=["FadingGradient"]),
    PRIVATE._replace(layers=["Clamping"], strategy="fed_avg_g"),
    PRIVATE._replace(layers=["Centring"], task="record"),
    PRIVATE._replace(layers=["Doubling", "Branching"]),
]


@pytest.fixture(autouse=True)
def _without_noise(monkeypatch):
    monkeypatch.setattr(gradients, "noised", lambda value, deviation: value)


@pytest.fixture(autouse=True)
def _one_task_at_a_time(monkeypatch):
    """Real trainers have a process each. As threads they share generators and Python's parser."""
    lock, perform = threading.Lock(), Executor.perform

    def in_turn(*arguments):
        with lock:
            return perform(*arguments)

    monkeypatch.setattr(Executor, "perform", in_turn)


def first_model(case):
    model = case.model()
    for name, layer in zip(case.layers, model.layers, strict=True):
        if name == "lazy":
            layer(torch.zeros(2, 6))
    return model


@pytest.mark.parametrize("seed", [*QUICK, *AT_LENGTH])
async def test_a_drawn_job_matches_plain_pytorch(tmp_path, with_workers, record_property, seed):
    await check(Case.drawn(seed), tmp_path, record_property)


@pytest.mark.parametrize("case", FOUND, ids=lambda case: f"{case.layers[0]}-{case.form}")
async def test_a_job_that_once_went_wrong(tmp_path, with_workers, record_property, case):
    await check(case, tmp_path, record_property)


async def check(case, folder, record_property):
    print(case)
    job = case.job(folder)
    start = start_from(job, first_model(case)).state_dict()
    job.change(train={"shuffle": bool(case.max_grad_norm)})

    try:
        await job.run(workers=case.workers)
    except InvalidInput as refusal:
        record_property("refusal", str(refusal))
        if case.may_be_refused_with(str(refusal)) and not job.out.exists():
            return
        raise

    plain = PlainRun(case, start)
    torch.testing.assert_close(job.weights, plain.weights, rtol=1e-4, atol=2e-5)
    assert job.history[-1]["test_loss"] == pytest.approx(plain.test_loss(), rel=1e-3, abs=1e-5)
    assert ("test_accuracy" in job.history[-1]) == TASKS[case.task].has_accuracy
