"""The examples, from a copy of their folders, as their own comments say to run them."""

import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import fedq
from fedq._worker import load_site
from fedq_common.concurrency import race
from fedq_common.errors import InvalidInput
from fedq_common.transport.rabbit import RabbitTransport
from fedq_worker.worker import Worker, WorkerSettings
from support import oracle
from support.examples import Example


@pytest.fixture(autouse=True)
def _each_has_its_own_model_py():
    sys.modules.pop("model", None)
    yield
    sys.modules.pop("model", None)


async def test_four_hospitals_from_raw_tables_to_predictions(tmp_path, url, with_workers):
    example = Example("hospitals", tmp_path)
    sites = [load_site(file) for file in example.folder.glob("*/site.toml")]
    workers = [
        Worker(RabbitTransport(url), WorkerSettings("cpu", site=site, in_process=True))
        for site in sites
    ]

    await race(example.run("rounds=10", broker=url), *(worker.serve() for worker in workers))

    last = example.history[-1]
    assert (len(last["sites"]), last["test_accuracy"] > 0.75) == (4, True)
    found = fedq.load(example.out).predict(example.folder / "new.csv")
    assert found["prediction"] == ["ill" if share > 0.5 else "healthy" for share in found["p_ill"]]
    assert len(found["prediction"]) == 5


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
