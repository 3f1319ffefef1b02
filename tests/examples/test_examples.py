"""The examples, from a copy of their folders, as their own comments say to run them."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch.testing import assert_close

from fedq._run.command import run_job
from fedq._run.job_file import load_job
from fedq._run.local_cluster import ClusterSettings
from fedq_common.concurrency import race
from fedq_common.errors import InvalidInput
from fedq_common.transport.rabbit import RabbitTransport
from fedq_worker.worker import Worker, WorkerSettings
from support import oracle

EXAMPLES = Path(__file__).parents[2] / "examples"


class Example:
    def __init__(self, name, parent):
        leftovers = shutil.ignore_patterns("runs", "state")
        self.folder = Path(shutil.copytree(EXAMPLES / name, parent / name, ignore=leftovers))
        self.file, self.out = self.folder / "job.toml", self.folder / "out"
        runpy.run_path(self.folder / "prepare.py")

    async def run(self, *overrides, broker=None):
        cluster = ClusterSettings(broker, None, "auto" if broker else "cpu", "warning")
        await run_job(load_job(self.file, list(overrides)), self.file, self.out, cluster)

    @property
    def history(self):
        return [json.loads(line) for line in (self.out / "history.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def _each_has_its_own_model_py():
    sys.modules.pop("model", None)
    yield
    sys.modules.pop("model", None)


async def test_two_sites_with_differently_saved_tables(tmp_path, fleet):
    example = Example("two_sites", tmp_path)
    sites = [f"--site={example.folder / name / 'site.toml'}" for name in ("north", "south")]

    run = fleet.run(example, *sites, "--device=cpu")

    await run.succeeds()
    assert run.events("starting")[0]["form"] == "graph"
    assert min(site["test_accuracy"] for site in example.history[-1]["sites"].values()) > 0.9
    layout = json.loads((example.out / "layout.json").read_text())
    assert layout["classes"] == ["benign", "malignant"]


@pytest.mark.slow
async def test_lora_on_distilgpt2_sends_its_base_once_to_a_default_worker(tmp_path, url):
    try:
        snapshot_download("distilbert/distilgpt2", allow_patterns="config.json")
    except OSError as error:
        pytest.skip(f"needs the Hugging Face hub: {error}")
    example = Example("lora", tmp_path)
    worker = Worker(RabbitTransport(url), WorkerSettings("cpu", in_process=True))

    await race(example.run("rounds=2", "train.steps=1", broker=url), worker.serve())

    first, second = example.history
    base, adapters = 81_912_576 * 4, 6 * 8 * (768 + 3 * 768) * 4
    assert first["bytes_down"] == pytest.approx(base + adapters, rel=0.001)
    assert second["bytes_down"] == pytest.approx(adapters, rel=0.01)
    assert second["bytes_up"] < 2.1 * adapters
    assert second["test_loss"] < first["test_loss"]
    model = runpy.run_path(example.folder / "model.py")["build"]().eval()
    model.load_state_dict(load_file(example.out / "model.safetensors"))
    tokens = load_file(example.folder / "test.safetensors")["y"]
    with torch.no_grad():
        its_own_loss = model(input_ids=tokens, labels=tokens).loss.item()
    assert second["test_loss"] == pytest.approx(its_own_loss, rel=1e-4)


def two_files(example, rows):
    """The example's images as two clients' files, so that plain PyTorch can follow."""
    with np.load(example.folder / "train.npz") as data:
        clients = [(data["x"][at : at + rows], data["y"][at : at + rows]) for at in (0, 8)]
    for number, (x, y) in enumerate(clients):
        np.savez(example.folder / f"{number}.npz", x=x, y=y)
    return [(x, y.astype(np.int64)) for x, y in clients]


@pytest.mark.parametrize(
    ("factory", "args"),
    [
        ("model:Vgg", {"num_classes": 2}),
        pytest.param("torchvision.models:resnet18", {"num_classes": 2}, marks=pytest.mark.slow),
        pytest.param(
            "torchvision.models:vgg11",
            {"num_classes": 1000, "dropout": 0.0},  # The whole 531 MB.
            marks=[pytest.mark.slow, pytest.mark.timeout(1200)],
        ),
    ],
)
async def test_float_labelled_images_train_with_momentum_as_in_pytorch(
    tmp_path, url, factory, args
):
    example = Example("vgg", tmp_path)
    clients = two_files(example, rows=2)
    worker = Worker(RabbitTransport(url), WorkerSettings("cpu", in_process=True))
    changes = [
        *("rounds=2", "data.train=['0.npz', '1.npz']", "train.shuffle=false"),
        *(f"model.factory={factory}", *(f"model.args.{k}={v}" for k, v in args.items())),
    ]

    await race(example.run(*changes, broker=url), worker.serve())

    module, _, name = factory.partition(":")
    torch.manual_seed(0)
    model = getattr(sys.modules[module], name)(**args)

    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.002, momentum=0.9)

    oracle.fed_avg(model, clients, rounds=2, optimizer=sgd, keep=True)
    assert_close(load_file(example.out / "model.safetensors"), model.state_dict())


async def test_nll_on_the_examples_logits_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(InvalidInput, match=r'cannot converge .* use loss = "cross_entropy"'):
        await Example("vgg", tmp_path).run("model.factory=model:Vgg", "train.loss=nll")
