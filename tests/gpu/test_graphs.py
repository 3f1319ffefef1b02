"""The captured step against the eager one."""

import random
from functools import lru_cache

import numpy as np
import pytest
import torch
from structlog.testing import capture_logs
from torch import nn
from torch.nn.utils import weight_norm
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from fedq_common.strategies.fed_prox import FedProx
from fedq_common.training.losses import objective
from fedq_common.training.optimizers import load_state, make_optimizer
from fedq_protos.tasks import Named
from fedq_worker.trainer.pytorch.cuda_graphs import CapturingStepper
from fedq_worker.trainer.pytorch.devices import open_device
from fedq_worker.trainer.pytorch.inference import evaluate
from fedq_worker.trainer.pytorch.replica import Replica
from fedq_worker.trainer.pytorch.stepper import Stepper, StepRule
from support import zoo
from support.jobs import Job, examples


def convolutional():
    return nn.Sequential(
        nn.Unflatten(1, (1, 2, 3)),
        nn.Conv2d(1, 4, 2, padding=1),
        nn.BatchNorm2d(4),
        nn.MaxPool2d(2),
        nn.Dropout(0.2),
        nn.Flatten(),
        nn.Linear(8, 3),
    )


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Late(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x * (2 if self.calls > 12 else 1))


class Jittery(nn.Linear):
    def forward(self, x):
        return super().forward(x * random.choice([1, 1, 1, 1, 1, 2]))


class Reassigning(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        self.mean = 0.5 * self.mean + 0.5 * x.mean(0)
        return super().forward(x - self.mean)


class Recurring(nn.Linear):
    last = None

    def forward(self, x):
        output = super().forward(x) + (0 if self.last is None else self.last)
        self.last = output.detach().mean(0)
        return output


class WarmingUp(nn.Linear):
    """Counts its steps in a tensor that stays on the host."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.steps = torch.tensor(0)

    def forward(self, x):
        self.steps += 1
        return super().forward(x * (2 if self.steps > 12 else 1))


class Drawing(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.rng = np.random.default_rng(0)

    def forward(self, x):
        return super().forward(x * self.rng.uniform())


class Renormalising(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.renorm(2, 0, 0.5)
        return super().forward(x)


@lru_cache(maxsize=1)
def ramp(rows, device):
    return torch.arange(rows, device=device)[:, None] / 10


class Borrowing(nn.Linear):
    def forward(self, x):
        return super().forward(x + ramp(len(x), x.device))


def train(build, optimizer, *, captured, sizes=(37, 33, 16), **rule):
    """Three clients in turn, each with its own rate; the last has the first's optimizer state."""
    device = open_device(torch.device("cuda", 0))
    torch.manual_seed(0)
    replica = Replica(build(), objective("cross_entropy"), device)
    anchored = frozenset(replica.parameters if rule.pop("anchored", False) else ())
    rule = StepRule(optimizer, FedProx(mu=0.5), anchored, **rule)
    stepper = CapturingStepper(replica, rule) if captured else Stepper(replica, rule, fused=True)
    start = {name: value.clone() for name, value in replica.model.state_dict().items()}
    ends = []
    for client, (rows, lr) in enumerate(zip(sizes, [0.05, 0.02, 0.01], strict=False)):
        x, y = (torch.tensor(array, device=device) for array in examples(rows, client))
        replica.load(start)
        anchors = {name: start[name] + client for name in anchored}
        stepper.begin(lr, ends[0]["optimizer"] if client == 2 else {}, anchors)
        for step, batch in enumerate(torch.arange(rows, device=device).split(8) * 2):
            stepper.step({"x": x, "y": y}, batch, seed=100 * client + step, short=len(batch) < 8)
        end = {
            "model": replica.model.state_dict(),
            "optimizer": stepper.optimizer_state(),
            "loss": stepper.loss_sum,
            "gradients": stepper.gradient_sums,
        }
        ends.append(tree_map_only(torch.Tensor, torch.clone, end))
    return stepper, ends


@pytest.mark.parametrize("build", [zoo.noisy, convolutional])
@pytest.mark.parametrize(
    "optimizer",
    [
        Named(name="sgd"),
        Named(name="sgd", args={"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
        Named(name="adam"),
        Named(name="adamw", args={"amsgrad": True}),
    ],
    ids=str,
)
def test_the_captured_step_equals_the_eager_one_to_the_bit(gpu, build, optimizer):
    stepper, captured = train(build, optimizer, captured=True)
    _, eager = train(build, optimizer, captured=False)

    assert stepper.why_eager is None
    assert stepper.replayed_steps == 2 * (4 + 4 + 2)
    assert_close(captured, eager, atol=0, rtol=0)


@pytest.mark.parametrize(
    "rule",
    [
        {"anchored": True},
        {"anchored": True, "sums_gradients": True},
        {"sums_gradients": True, "descends": False},
    ],
    ids=["fed_prox", "scaffold", "fed_avg_g"],
)
def test_a_strategys_part_of_the_step_is_captured_with_it(gpu, rule):
    momentum = Named(name="sgd", args={"momentum": 0.9})
    stepper, captured = train(zoo.noisy, momentum, captured=True, **rule)
    _, eager = train(zoo.noisy, momentum, captured=False, **rule)
    _, plain = train(zoo.noisy, momentum, captured=False)

    assert stepper.replayed_steps == 2 * (4 + 4 + 2)
    assert_close(captured, eager, atol=0, rtol=0)
    assert not captured[-1]["model"]["0.weight"].equal(plain[-1]["model"]["0.weight"])


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (Branching, "synchronizing"),
        (Late, "replaces the model's attribute 1.calls"),
        (Jittery, "draws random numbers on the host"),
        (Reassigning, "replaces the model's attribute 1.mean"),
        (Recurring, "reads 1.last, which an earlier step has made"),
        (Renormalising, "replaces the model's attribute 1.weight"),
        (WarmingUp, "attribute 1.steps on the host"),
        (Drawing, "attribute 1.rng on the host"),
        (Borrowing, "kept outside the model"),
    ],
)
def test_a_model_that_cannot_be_captured_runs_eagerly_and_says_why_once(gpu, layer, reason):
    def build():
        model = nn.Sequential(nn.Dropout(0.1), layer(6, 3))
        model[1].calls = 0
        ramp.cache_clear()
        return model

    with capture_logs() as logs:
        stepper, fallen_back = train(build, Named(name="adam"), captured=True)
    _, eager = train(build, Named(name="adam"), captured=False)

    (line,) = logs
    assert reason in line["reason"]
    assert stepper.replayed_steps == 0
    assert_close(fallen_back, eager, atol=0, rtol=0)


class Watched(nn.Linear):
    def forward(self, x):
        self.last_output = super().forward(x)
        return self.last_output


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_tensor_that_is_only_put_aside_is_no_obstacle(gpu):
    def build():
        return nn.Sequential(weight_norm(nn.Linear(6, 6)), Watched(6, 3))

    stepper, captured = train(build, Named(name="adam"), captured=True)
    _, eager = train(build, Named(name="adam"), captured=False)

    assert stepper.replayed_steps == 2 * (4 + 4 + 2)
    assert_close(captured, eager, atol=0, rtol=0)


class ChangedByShortBatches(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("offset", torch.zeros(6), persistent=False)

    def forward(self, x):
        if len(x) < 8:
            self.offset = x.mean(0)
        return super().forward(x + self.offset)


class SwitchedOutside(nn.Linear):
    scale = 1

    def __init__(self):
        super().__init__(6, 3)
        SwitchedOutside.scale = 1

    def forward(self, x):
        SwitchedOutside.scale = 2 if len(x) < 8 else self.scale
        return super().forward(x * self.scale)


@pytest.mark.parametrize(
    ("build", "reason"),
    [(ChangedByShortBatches, "attribute offset"), (SwitchedOutside, "steps disagree")],
)
def test_a_graph_is_given_up_once_an_eager_step_has_outdated_it(gpu, build, reason):
    stepper, mixed = train(build, Named(name="adam"), captured=True)
    _, eager = train(build, Named(name="adam"), captured=False)

    assert reason in stepper.why_eager
    assert stepper.replayed_steps == 4
    assert_close(mixed, eager, atol=0, rtol=0)


def test_a_graph_is_checked_again_after_scoring(gpu):
    stepper, _ = train(SwitchedOutside, Named(name="sgd"), captured=True, sizes=[16])
    batch = {k: torch.tensor(v, device=gpu) for k, v in zip("xy", examples(8), strict=True)}
    assert stepper.is_captured

    evaluate(stepper.replica, [{name: column[:3] for name, column in batch.items()}])
    stepper.begin(0.1, {}, {})
    stepper.step(batch, torch.arange(8, device=gpu), seed=0, short=False)

    assert "steps disagree" in stepper.why_eager


def test_saved_optimizer_state_takes_its_parameters_layout():
    parameters = {"w": torch.zeros(2, 3, 4, 4).to(memory_format=torch.channels_last)}
    adam = make_optimizer(Named(name="adam"), parameters)

    load_state(adam, parameters, {"w/exp_avg": torch.ones(2, 3, 4, 4), "w/step": torch.tensor(2.0)})

    assert adam.state[parameters["w"]]["exp_avg"].stride() == parameters["w"].stride()
    assert adam.state[parameters["w"]]["step"] == 2


async def test_a_job_on_the_gpu_is_captured_repeatable_and_close_to_the_cpu(tmp_path, gpu):
    settings = {"rounds": 3, "data": {"test": "test.npz"}, "train": {"optimizer": "adam"}}
    with capture_logs() as logs:
        singly = await Job(tmp_path / "a", **settings).run(
            "round.clients_per_task=1", device="cuda"
        )
        grouped = await Job(tmp_path / "b", **settings).run(
            "round.clients_per_task=4", device="cuda"
        )
    on_cpu = await Job(tmp_path / "c", **settings).run(device="cpu")

    assert not [line for line in logs if line["log_level"] == "warning"]
    assert singly.bits == grouped.bits
    assert_close(singly.weights, on_cpu.weights, atol=1e-4, rtol=1e-4)
