"""Each option of the built-in loop against the same thing in plain PyTorch."""

import copy
import inspect
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from structlog.testing import capture_logs
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from fedq_common.training.losses import objective
from fedq_protos.job import TrainSettings
from support import oracle, own, zoo
from support.jobs import Job
from support.privacy import NOISY
from support.sites import Site, SiteJob

SGD = partial(torch.optim.SGD, lr=0.1)


def trained_alone(model, client, optimizer, rounds=2, accumulate=1, clip=None, factor=None):
    """One client, whose optimizer lasts. Each round is an epoch, and ends with a step."""
    batches = list(zip(*(torch.tensor(each).split(8) for each in client), strict=True))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor or (lambda step: 1))
    for start in [*range(0, len(batches), accumulate)] * rounds:
        optimizer.zero_grad()
        for x, y in (group := batches[start : start + accumulate]):
            (functional.cross_entropy(model(x), y) / len(group)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        schedule.step()
    return model.state_dict()


OPTIMIZERS = {
    name.lower().replace("sparse", "sparse_"): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS")
}


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"sgd", "adam", "adamw"}))
async def test_each_optimizer_with_its_state_carried_over_rounds(tmp_path, name):
    factory = {"muon": own.matrices, "sparse_adam": own.sparse}.get(name, zoo.mlp)
    settings = {"adagrad": {"initial_accumulator_value": 0.5}, "rmsprop": {"momentum": 0.5}}.get(
        name, {}
    )
    job = Job(tmp_path, [20], model={"factory": f"{factory.__module__}:{factory.__name__}"})
    if name == "sparse_adam":
        job.clients = [(np.arange(40).reshape(20, 2) % 10, job.clients[0][1])]
        job.save("0.npz", *job.clients[0])
    model = oracle.start_from(
        job.change(train={"optimizer": {"name": name, **settings}}), factory()
    )

    await job.run()

    optimizer = OPTIMIZERS[name](model.parameters(), **settings)
    assert_close(job.weights, trained_alone(model, job.clients[0], optimizer))
    usual = inspect.signature(OPTIMIZERS[name]).parameters["lr"].default
    assert TrainSettings(optimizer=name).optimizer.lr == usual


async def test_an_optimizer_that_begins_with_state_begins_so_for_each_client(tmp_path):
    job = Job(tmp_path, train={"optimizer": {"name": "adagrad", "initial_accumulator_value": 0.5}})
    model = oracle.start_from(job, zoo.mlp())

    await job.run()

    adagrad = partial(torch.optim.Adagrad, initial_accumulator_value=0.5)
    oracle.fed_avg(model, job.clients, rounds=2, optimizer=adagrad)
    assert_close(job.weights, model.state_dict())


@pytest.mark.parametrize("accumulate", [1, 2])
async def test_groups_clipping_accumulation_and_a_schedule_by_step(tmp_path, device, accumulate):
    groups = [{"match": "0.*", "lr": 0.03}, {"match": "*.bias", "weight_decay": 0}]
    train = {
        "optimizer": {"name": "adamw", "lr": 0.1, "weight_decay": 0.3, "groups": groups},
        "schedule": {"name": "linear", "unit": "step", "warmup": 2},
        "clip_grad_norm": 0.2,
        "accumulate": accumulate,
    }
    job = Job(tmp_path, [37], train=train)
    model = oracle.start_from(job, zoo.mlp())

    with capture_logs() as logs:
        await job.run(device=device)

    first, last = model[0], model[2]
    listed = [
        {"params": first.parameters(), "lr": 0.03},
        {"params": [last.bias], "weight_decay": 0},
        {"params": [last.weight]},
    ]
    steps = 2 * -(-5 // accumulate)

    def factor(done):
        return (done + 1) / 3 if done < 2 else (steps - done) / (steps - 2)

    optimizer = torch.optim.AdamW(listed, lr=0.1, weight_decay=0.3)
    expected = trained_alone(model, job.clients[0], optimizer, 2, accumulate, 0.2, factor)
    assert_close(job.weights, expected)
    assert not [line for line in logs if line["log_level"] == "warning"]  # The step is captured.


async def test_a_schedule_over_the_whole_run_cannot_be_stretched_later(tmp_path, failure):
    job = Job(tmp_path, rounds=4, train={"schedule": "linear"})
    model = oracle.start_from(job, zoo.mlp())

    await job.run()

    oracle.fed_avg(model, job.clients, rounds=4, optimizer=SGD, lrs=[0.1, 0.075, 0.05, 0.025])
    assert_close(job.weights, model.state_dict())
    assert "a length of its own as `rounds`" in await failure(job, "rounds=5")


@pytest.mark.parametrize("form", ["recipe", "graph", "code"])
async def test_frozen_layers_get_no_gradient_and_stay_in_eval_mode(tmp_path, form):
    job = Job(tmp_path, factory="noisy", model={"freeze": ["[013]"], "form": form})
    model = zoo.noisy()
    model[1].running_mean.normal_()
    before = copy.deepcopy(oracle.start_from(job, model).state_dict())

    await job.run()

    model[:4].requires_grad_(False).eval()
    oracle.fed_avg(model, job.clients, rounds=2, optimizer=SGD)
    assert_close(job.weights, model.state_dict())
    assert all(job.weights[name].equal(before[name]) for name in before if name[0] != "4")


def balanced(y):
    return torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=y)).float()


async def test_cross_entropy_with_all_its_options(tmp_path, device):
    loss = {"label_smoothing": 0.1, "weight": "balanced", "ignore_index": 255}
    job = Job(tmp_path, train={"loss": loss}, data={"test": "0.npz"})
    for number, (x, y) in enumerate(job.clients):
        y[::5] = 255
        job.save(f"{number}.npz", x, y.astype(np.uint8))
    model = oracle.start_from(job, zoo.mlp())

    await job.run(device=device)

    labels = np.concatenate([y[y != 255] for _, y in job.clients])
    plain = nn.CrossEntropyLoss(balanced(labels), ignore_index=255, label_smoothing=0.1)
    oracle.fed_avg(model, job.clients, rounds=2, optimizer=SGD, loss=plain)
    assert_close(job.weights, model.state_dict())
    x, y = map(torch.tensor, job.clients[0])
    assert job.history[-1]["test_loss"] == pytest.approx(plain(model(x), y).item(), 1e-5)


async def test_classes_are_balanced_over_all_sites_once(tmp_path, with_workers):
    sites = [Site(tmp_path, "north", lacks=0), Site(tmp_path, "south", 40)]
    job = SiteJob(tmp_path / "job", sites, rounds=1, train={"loss": {"weight": "balanced"}})
    model = oracle.start_from(job, zoo.mlp())

    await job.run()
    await job.run("rounds=2")

    plain = nn.CrossEntropyLoss(balanced(np.concatenate([site.train[1] for site in sites])))
    oracle.fed_avg(model, [site.train for site in sites], rounds=2, optimizer=SGD, loss=plain)
    assert_close(job.weights, model.state_dict())


def cox(risks, labels):
    risks, events, times = risks[:, 0], *labels.T
    terms = [risks[times >= times[i]].logsumexp(0) - risks[i] for i in events.nonzero()[:, 0]]
    return sum(terms, 0 * risks.sum()) / max(1, len(terms))


def weighted_bce(weight):
    return partial(functional.binary_cross_entropy_with_logits, pos_weight=torch.tensor(weight))


@pytest.mark.parametrize(
    ("loss", "labels", "plain"),
    [
        ("mse", lambda x: x[:, 2:3], functional.mse_loss),
        ("l1", lambda x: x[:, 2:3], functional.l1_loss),
        ({"name": "bce", "pos_weight": 3}, lambda x: x[:, 2:3] > 0, weighted_bce(3)),
        (
            {"name": "bce", "pos_weight": "balanced"},
            lambda x: x[:, 1:2] < 5 / 64,
            weighted_bce(50 / 15),
        ),
        ("cox", lambda x: np.stack([x[:, 2] > 0, x[:, 3].round()], 1), cox),
    ],
    ids=["mse", "l1", "pos_weight", "balanced", "cox"],
)
async def test_losses_of_one_output(tmp_path, loss, labels, plain):
    job = Job(tmp_path, args={"classes": 1}, train={"loss": loss})
    clients = [(x, labels(x).astype(np.float32)) for x, _ in job.clients]
    for number, client in enumerate(clients):
        job.save(f"{number}.npz", *client)
    model = oracle.start_from(job, zoo.mlp(classes=1))

    await job.run()

    losses = oracle.fed_avg(model, clients, rounds=2, optimizer=SGD, loss=plain)
    assert_close(job.weights, model.state_dict())
    assert [record["train_loss"] for record in job.history] == pytest.approx(losses)


def test_dice_by_hand():
    sure = 50 * torch.tensor([[[[1.0, 1, -1, -1]]]])
    masks = torch.tensor([[[1, 0, 0, 0]]])
    dice = objective("dice").loss

    assert dice(sure, {"y": masks.float()}).item() == pytest.approx(1 - 2 / 3, abs=1e-5)
    by_class = torch.cat([-sure, sure], 1)
    assert dice(by_class, {"y": masks}).item() == pytest.approx(1 - (2 / 3 + 4 / 5) / 2, abs=1e-5)
    assert dice(by_class, {"y": torch.tensor([[[1, -100, 0, 0]]])}).item() == pytest.approx(
        0, abs=1e-5
    )


async def test_fed_nova_as_in_its_paper(tmp_path):
    job = Job(
        tmp_path, rounds=1, strategy="fed_nova", train={"optimizer": {"lr": 0.1, "momentum": 0.5}}
    )
    model = oracle.start_from(job, zoo.mlp())

    await job.run()

    start, shares = model.state_dict(), np.array([20, 33, 12]) / 65
    norms = [(steps - 0.5 * (1 - 0.5**steps) / 0.5) / 0.5 for steps in (3, 5, 2)]
    expected = copy.deepcopy(start)
    for client, share, norm in zip(job.clients, shares, norms, strict=True):
        local = copy.deepcopy(model)
        for name, end in trained_alone(
            local, client, SGD(local.parameters(), momentum=0.5), 1
        ).items():
            expected[name] += shares @ norms * share * (end - start[name]) / norm
    assert_close(job.weights, expected)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"model": {"freeze": "backbone"}}, "model.freeze: unknown layer 'backbone'"),
        ({"train": {"loss": {"name": "l1", "weight": [1]}}}, "l1 takes no `weight`"),
        ({"train": {"loss": {"weight": [1, 2]}}}, "weight has 2 numbers, but the model has 3"),
        ({"train": {"optimizer": {"name": "rmsprop", "alfa": 1}}}, "did you mean 'alpha'"),
        ({"train": {"optimizer": {"groups": [{"match": "9"}]}}}, "unknown layer '9'"),
        ({"train": {"optimizer": {"groups": [{"match": "0", "betas": 1}]}}}, "unknown key 'betas'"),
        ({"train": {"optimizer": "lbfgs"}}, "unknown name 'lbfgs'"),
        ({"train": {"loss": "model"}}, "unexpected keyword argument 'labels'"),
        ({"train": {"loss": {"weight": "balanced"}}, "privacy": NOISY}, 'in place of "balanced"'),
        ({"strategy": "fed_nova", "privacy": NOISY | {"unit": "client"}}, "effective_steps"),
    ],
)
async def test_an_option_that_cannot_work_is_named(tmp_path, failure, tables, message):
    assert message in await failure(Job(tmp_path, **tables))


async def test_a_negative_weight_of_an_item_is_refused(tmp_path, failure):
    job = Job(tmp_path)
    job.tables["data"] = {"factory": "support.own:items", "args": {"form": "three"}}

    assert "one number and not negative" in await failure(job.change())
