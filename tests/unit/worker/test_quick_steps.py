"""The CPU's shorter ways through a step give the bits of the long ones."""

import copy

import pytest
import torch
from torch import nn

from fedq_common.strategies.fed_avg_w import FedAvgW
from fedq_common.training.losses import objective
from fedq_protos.tasks import Named
from fedq_worker.trainer.pytorch.cuda_graphs import stepper_for
from fedq_worker.trainer.pytorch.replica import Replica
from fedq_worker.trainer.pytorch.stepper import StepRule


@pytest.mark.parametrize("loss", ["cross_entropy", "nll"])
@pytest.mark.parametrize("ignored", [0, 0.4, 1])
def test_the_quick_loss_has_the_bits_and_gradients_of_the_general_one(loss, ignored):
    built_in = objective(loss)
    for rows in (1, 3, 7, 10, 49, 333, 5000):
        scores = torch.randn(rows, 11, requires_grad=True)
        batch = {"y": torch.randint(11, (rows,)).masked_fill(torch.rand(rows) < ignored, -100)}

        quick, general = built_in.quick_loss(scores, batch), built_in.loss(scores, batch)

        assert quick.equal(general)
        assert torch.equal(*(torch.autograd.grad(each, scores)[0] for each in (quick, general)))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01},
        {"momentum": 0.5, "dampening": 0.3, "maximize": True},
    ],
    ids=str,
)
def test_sgd_has_the_bits_of_torchs_optimizer(settings):
    plain = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    plain.unused = nn.Parameter(torch.ones(2))
    replica = Replica(copy.deepcopy(plain), objective("cross_entropy"), torch.device("cpu"))
    rule = StepRule(Named(name="sgd", args=settings), FedAvgW())
    stepper = stepper_for(replica, rule, may_capture=False)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, **settings)
    x, y = torch.randn(40, 5), torch.randint(3, (40,))

    stepper.begin(0.1, {}, {})
    for rows in torch.arange(40).split(7):
        stepper.step({"x": x, "y": y}, rows, seed=0, short=False)
        optimizer.zero_grad()
        nn.functional.cross_entropy(plain(x[rows]), y[rows]).backward()
        optimizer.step()

    assert all(map(torch.equal, replica.model.parameters(), plain.parameters()))
