"""Strategies against their papers' algorithms, written out in plain PyTorch."""

import copy
import itertools
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

from support import oracle, zoo
from support.jobs import Job, examples

CLOSE = {"atol": 2e-6, "rtol": 1e-5}


def vector(model):
    return parameters_to_vector(model.parameters()).detach()


def gradient(model, at, batch):
    vector_to_parameters(at.clone(), model.parameters())
    loss = cross_entropy(model(batch[0]), batch[1])
    return parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))


def final_vector(job):
    model = zoo.mlp()
    model.load_state_dict(job.weights)
    return vector(model)


async def test_scaffold_is_the_papers_algorithm_with_option_two_under_sampling(tmp_path):
    job = Job(tmp_path, [16] * 4, rounds=5, train={"steps": 3}, round={"fraction": 0.5})
    model = oracle.start_from(
        job.change(strategy={"name": "scaffold", "server_lr": 0.8}), zoo.mlp()
    )

    await job.run()

    x, batches = vector(model), [oracle.endless_batches(*client, 8) for client in job.clients]
    c, c_i = 0 * x, [0 * x] * 4
    for record in job.history:
        changes, control_changes = [], []
        for i in map(int, record["clients"]):
            y = x
            for batch in itertools.islice(batches[i], 3):
                y = y - 0.1 * (gradient(model, y, batch) - c_i[i] + c)
            new_c_i = c_i[i] - c + (x - y) / (3 * 0.1)
            changes.append(y - x)
            control_changes.append(new_c_i - c_i[i])
            c_i[i] = new_c_i
        x, c = x + 0.8 * sum(changes) / 2, c + sum(control_changes) / 4
    assert_close(final_vector(job), x, **CLOSE)


async def test_diloco_is_adamw_inside_and_torchs_nesterov_outside(tmp_path):
    outer = {"name": "fed_avg_m", "server_lr": 0.7, "momentum": 0.9, "nesterov": True}
    job = Job(tmp_path, rounds=4, strategy=outer, train={"optimizer": "adamw"})
    model = oracle.start_from(job, zoo.mlp())

    await job.run()

    nesterov = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    for _ in range(4):
        mean = copy.deepcopy(model)
        oracle.fed_avg(mean, job.clients, rounds=1, optimizer=torch.optim.AdamW)
        for weight, trained in zip(model.parameters(), mean.parameters(), strict=True):
            weight.grad = (weight - trained).detach()
        nesterov.step()
    assert_close(job.weights, model.state_dict(), **CLOSE)


async def test_fed_prox_pairs_by_name_in_a_model_with_buffers_from_round_one(tmp_path):
    job = Job(tmp_path, [24], "normed", rounds=2, strategy={"name": "fed_prox", "mu": 2})
    model = oracle.start_from(job, zoo.normed())

    await job.run()

    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        anchor = vector(model)
        for x, y in itertools.islice(oracle.endless_batches(*job.clients[0], 8), 3):
            sgd.zero_grad()
            distance = parameters_to_vector(model.parameters()) - anchor
            (cross_entropy(model(x), y) + 2 / 2 * distance.square().sum()).backward()
            sgd.step()
    assert_close(job.weights, model.state_dict(), **CLOSE)


@pytest.mark.parametrize(
    ("personal", "layer"), [({"batch_norm": True}, "1."), ({"layers": ["3"]}, "3.")]
)
async def test_personal_layers_stay_with_their_clients(tmp_path, wiretap, personal, layer):
    sizes = [16, 32, 8]
    job = Job(tmp_path, sizes, "normed", rounds=3, personal=personal, data={"test": "test.npz"})
    model = oracle.start_from(job, zoo.normed())

    await job.run()

    replicas, sgd = [copy.deepcopy(model) for _ in sizes], partial(torch.optim.SGD, lr=0.1)
    for _ in range(3):
        for replica, client in zip(replicas, job.clients, strict=True):
            oracle.fed_avg(replica, [client], rounds=1, optimizer=sgd)
        mean = oracle.average([replica.state_dict() for replica in replicas], sizes)
        for replica in replicas:
            shared = {name: value for name, value in mean.items() if not name.startswith(layer)}
            replica.load_state_dict(shared, strict=False)
    assert not [name for name in wiretap.tensors(1, 0) if name.startswith(layer)]
    assert_close(job.weights, mean, check_dtype=False, **CLOSE)
    x, y = map(torch.tensor, examples(50, seed=99))
    test_loss = 0
    for client, (replica, size) in enumerate(zip(replicas, sizes, strict=True)):
        own = load_file(job.out / "model.personal" / f"{client}.safetensors")
        assert all(name.startswith(layer) for name in own)
        assert_close(job.weights | own, replica.state_dict(), **CLOSE)
        test_loss += nn.functional.cross_entropy(replica.eval()(x), y).item() * size / sum(sizes)
    assert job.history[-1]["test_loss"] == pytest.approx(test_loss, abs=1e-5)
