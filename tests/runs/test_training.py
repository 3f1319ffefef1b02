"""A run's result is that of the same training written in plain PyTorch."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from structlog.testing import capture_logs
from torch.nn import functional
from torch.optim import SGD, Adam, AdamW
from torch.testing import assert_close

from support import oracle, zoo
from support.jobs import Job, PuppetJob, examples

PLAIN_SGD = partial(SGD, lr=0.1)
MOMENTUM = {"name": "sgd", "lr": 0.1, "momentum": 0.9}


async def assert_matches_plain_pytorch(job, model, optimizer=PLAIN_SGD, **loop):
    oracle.start_from(job, model)
    await job.run()

    rounds = job.tables["rounds"]
    losses = oracle.fed_avg(model, job.clients, rounds=rounds, optimizer=optimizer, **loop)
    assert_close(job.weights, dict(model.state_dict()))
    assert [record["train_loss"] for record in job.history] == pytest.approx(losses, rel=1e-5)


def rewrite(job, change):
    job.clients = [change(x, y) for x, y in job.clients]
    for number, (x, y) in enumerate(job.clients):
        job.save(f"{number}.npz", x, y)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (SGD, {"lr": 0.1}),
        (SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
        (SGD, {"lr": 0.01, "momentum": 0.5, "dampening": 0.3, "maximize": True}),
        (Adam, {}),
        (Adam, {"lr": 0.01, "betas": [0.8, 0.6], "eps": 1e-3, "amsgrad": True}),
        (Adam, {"lr": 0.01, "weight_decay": 0.1}),
        (AdamW, {"lr": 0.01}),
    ],
)
async def test_optimizers_take_torchs_arguments_and_defaults(tmp_path, kind, arguments):
    job = Job(tmp_path, train={"optimizer": {"name": kind.__name__.lower(), **arguments}})

    await assert_matches_plain_pytorch(job, zoo.mlp(), partial(kind, **arguments))


@pytest.mark.parametrize(
    ("train", "loop"),
    [
        pytest.param({"epochs": 3}, {"epochs": 3}, id="epochs"),
        pytest.param({"steps": 2}, {"steps": 2}, id="steps-go-on-across-rounds"),
        pytest.param({"steps": 7}, {"steps": 7}, id="steps-go-past-an-epoch"),
        pytest.param({"batch_size": [3, 16, 5]}, {"size": [3, 16, 5]}, id="a-size-for-each"),
        pytest.param({"batch_size": 100}, {"size": 100}, id="a-batch-above-the-data"),
    ],
)
async def test_clients_take_the_batches_asked_for(tmp_path, train, loop):
    await assert_matches_plain_pytorch(Job(tmp_path, rounds=3, train=train), zoo.mlp(), **loop)


@pytest.mark.parametrize(
    ("sizes", "setting", "is_kept"),
    [
        ([20, 12], {}, False),
        ([20, 12], {"keep_optimizer_state": True}, True),
        ([20], {}, True),
        ([20], {"keep_optimizer_state": False}, False),
    ],
)
async def test_momentum_is_kept_if_asked_or_for_a_lone_client(tmp_path, sizes, setting, is_kept):
    job = Job(tmp_path, sizes, rounds=3, train={"optimizer": MOMENTUM, **setting})

    optimizer = partial(PLAIN_SGD, momentum=0.9)
    await assert_matches_plain_pytorch(job, zoo.mlp(), optimizer, keep=is_kept)


async def test_adams_moments_and_step_count_are_kept(tmp_path):
    job = Job(tmp_path, rounds=3, train={"optimizer": "adam", "keep_optimizer_state": True})

    await assert_matches_plain_pytorch(job, zoo.mlp(), Adam, keep=True)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ({"name": "step", "gamma": 0.5, "every": 2}, [1, 1, 0.5, 0.5, 0.25]),
        ({"name": "cosine", "rounds": 3, "floor": 0.2}, [1, 0.8, 0.4, 0.2, 0.2]),
        ({"name": "constant", "warmup": 3}, [0.25, 0.5, 0.75, 1, 1]),
        ({"name": "step", "gamma": 0.1, "warmup": 1}, [0.5, 1, 0.1]),
    ],
)
async def test_a_schedule_scales_the_rate_by_round(tmp_path, schedule, factors):
    job = Job(tmp_path, [9, 8], rounds=len(factors), train={"schedule": schedule})

    await assert_matches_plain_pytorch(job, zoo.mlp(), lrs=[0.1 * each for each in factors])


def on_a_column(loss):
    return lambda output, y: loss(output[:, 0], y)


@pytest.mark.parametrize(
    ("name", "factory", "args", "targets", "loss"),
    [
        ("nll", "log_probabilities", {}, lambda y: y, functional.nll_loss),
        ("support.zoo:smoothed_loss", "mlp", {}, lambda y: y, zoo.smoothed_loss),
        ("torch.nn:MultiMarginLoss", "mlp", {}, lambda y: y, functional.multi_margin_loss),
        ("cross_entropy", "mlp", {}, lambda y: np.float32(np.eye(3) * 0.7 + 0.1)[y], None),
        (
            "l2",
            "mlp",
            {"classes": 1},
            lambda y: np.float32(y / 3),
            on_a_column(functional.mse_loss),
        ),
        (
            "bce",
            "mlp",
            {"classes": 1},
            lambda y: np.float32(y > 0),
            on_a_column(functional.binary_cross_entropy_with_logits),
        ),
    ],
    ids=["nll", "own-function", "own-class", "probabilities", "l2", "bce"],
)
async def test_losses(tmp_path, name, factory, args, targets, loss):
    job = Job(tmp_path, factory=factory, args=args, train={"loss": name})
    rewrite(job, lambda x, y: (x, targets(y)))

    await assert_matches_plain_pytorch(job, getattr(zoo, factory)(**args), loss=loss)


async def test_batch_norm_statistics_are_trained_and_averaged(tmp_path):
    await assert_matches_plain_pytorch(Job(tmp_path, [20, 34, 12], "normed"), zoo.normed())


async def test_a_last_batch_of_one_is_normalised_with_the_running_statistics(tmp_path):
    def choose_mode(layer, inputs):
        layer.train(len(inputs[0]) > 1)

    model = zoo.normed()
    model[1].register_forward_pre_hook(choose_mode)

    await assert_matches_plain_pytorch(Job(tmp_path, [17, 9], "normed"), model)


async def test_tied_tensors_stay_tied_and_frozen_ones_never_change_or_travel_up(tmp_path, wiretap):
    job = Job(tmp_path, factory="tied_and_frozen", round={"clients_per_task": 1})
    job.change(train={"optimizer": {"name": "adamw", "weight_decay": 0.5}})
    model = zoo.tied_and_frozen()
    frozen = model[0].weight.clone()

    await assert_matches_plain_pytorch(job, model, partial(AdamW, weight_decay=0.5))

    assert job.weights["0.weight"].equal(frozen)
    assert job.weights["1.weight"].equal(job.weights["2.weight"])
    assert wiretap.tensors(1, 0).keys() == {"1.weight", "1.bias", "2.bias", "3.weight", "3.bias"}


async def test_an_unused_parameter_stays_and_the_seed_rebuilds_an_unsaved_buffer(tmp_path):
    job = Job(tmp_path, factory="with_a_spare_part", seed=7, train={"optimizer": "adamw"})
    torch.manual_seed(7)

    await assert_matches_plain_pytorch(job, zoo.with_a_spare_part(), AdamW)

    assert job.weights["spare"].tolist() == [1, 1]


async def test_a_buffer_may_hold_infinity_by_design(tmp_path):
    await assert_matches_plain_pytorch(Job(tmp_path, factory="Masked"), zoo.Masked())


async def test_lazy_layers_take_their_shapes_from_the_data(tmp_path):
    model = zoo.lazy()
    model(torch.zeros(1, 6))

    await assert_matches_plain_pytorch(Job(tmp_path, factory="lazy"), model)


async def test_whole_numbers_are_tokens_to_a_model_that_looks_them_up(tmp_path):
    job = Job(tmp_path, factory="tokens")
    rewrite(job, lambda x, y: (np.int32(abs(x) * 10) % 20, y))

    await assert_matches_plain_pytorch(job, zoo.tokens())


async def test_bytes_are_reshaped_and_divided_as_asked(tmp_path):
    job = Job(tmp_path, data={"shape": [6], "divide_by": 16})
    rewrite(job, lambda x, y: (np.uint8(abs(x) * 10).reshape(-1, 2, 3), y))
    job.clients = [(np.float32(x.reshape(-1, 6) / 16), y) for x, y in job.clients]

    await assert_matches_plain_pytorch(job, zoo.mlp())


async def test_a_bfloat16_model_trains_and_travels_in_bfloat16(tmp_path, wiretap):
    model = zoo.half_precision()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())

    await assert_matches_plain_pytorch(Job(tmp_path, factory="half_precision"), model)

    assert {tensor.dtype for tensor in wiretap.tensors(1, 0).values()} == {torch.bfloat16}


@pytest.mark.parametrize("clients_per_task", [1, 4])
async def test_state_outside_the_state_dict_reaches_no_other_client(tmp_path, clients_per_task):
    job = Job(tmp_path, factory="Counting", round={"clients_per_task": clients_per_task})
    model = oracle.start_from(job, zoo.Counting())

    await job.run()

    for _ in range(2):  # Each call trains fresh copies of a model that has never been called.
        oracle.fed_avg(model, job.clients, rounds=1, optimizer=PLAIN_SGD)
    assert_close(job.weights, dict(model.state_dict()))


@pytest.mark.filterwarnings("ignore:.* does not have a deterministic implementation")
async def test_an_operator_with_no_deterministic_kernel_trains_and_is_named_once(tmp_path):
    with capture_logs() as logs:
        await assert_matches_plain_pytorch(Job(tmp_path, factory="Unpooling"), zoo.Unpooling())

    (warning,) = [line for line in logs if "deterministic" in line["event"]]
    assert "unpool" in warning["operator"]


async def test_each_epoch_has_every_example_once_in_an_order_of_its_own(tmp_path):
    job = await PuppetJob(tmp_path, [20, 20], rounds=3, train={"steps": 2}).run()

    seen = [[row for _, rows in job.steps(client) for row in rows] for client in (0, 1)]
    epochs = [tuple(half) for rows in seen for half in (rows[:20], rows[20:])]
    assert [sorted(epoch) for epoch in epochs] == [list(range(20))] * 4
    assert len(set(epochs)) == 4


def scores(model, x, y):
    output, y = model.eval()(torch.tensor(x)), torch.tensor(y)
    hits = (output.argmax(1) == y)[y != -100]
    return functional.cross_entropy(output, y).item(), hits.double().mean().item()


async def test_evaluation_is_of_the_rounds_model_in_eval_mode_on_every_example(tmp_path):
    job = Job(tmp_path, factory="noisy", data={"test": "test.npz", "validation": "held.npz"})
    held_out = {"test": examples(1031, seed=5), "validation": examples(3, seed=6)}
    job.save("test.npz", *held_out["test"])
    job.save("held.npz", *held_out["validation"])
    model = zoo.noisy()

    for rounds in (1, 2):
        await job.change(rounds=rounds).run()

        model.load_state_dict(job.weights, strict=True)
        for split, (x, y) in held_out.items():
            reported = job.history[-1][f"{split}_loss"], job.history[-1][f"{split}_accuracy"]
            assert reported == pytest.approx(scores(model, x, y), rel=1e-6)


@pytest.mark.parametrize("metric", ["loss", "accuracy"])
async def test_evaluation_leaves_out_ignored_labels(tmp_path, metric):
    job = Job(tmp_path, rounds=1, data={"test": "test.npz"})
    x, y = examples(1031, seed=5)
    y[:500][np.arange(500) % 4 > 0] = -100
    job.save("test.npz", x, y)

    await job.run()

    (model := zoo.mlp()).load_state_dict(job.weights)
    expected = dict(zip(["loss", "accuracy"], scores(model, x, y), strict=True))
    assert job.history[0][f"test_{metric}"] == pytest.approx(expected[metric], rel=1e-6)


async def test_a_batch_of_only_ignored_labels_does_not_cost_the_client_its_round(tmp_path):
    job = Job(tmp_path, [9], rounds=1)
    rewrite(job, lambda x, y: (x, np.append(y[:-1], -100)))
    model = oracle.start_from(job, zoo.mlp())

    await job.run()

    oracle.fed_avg(model, job.clients, rounds=1, optimizer=PLAIN_SGD)
    assert_close(job.weights, dict(model.state_dict()))
    assert math.isfinite(job.history[0]["train_loss"])


async def test_the_history_has_the_documented_keys_and_the_bytes_really_sent(tmp_path, wiretap):
    job = await Job(tmp_path, data={"test": "test.npz"}, round={"clients_per_task": 1}).run()

    always = {"round", "clients", "examples", "seconds", "bytes_up", "bytes_down", "train_loss"}
    for number, record in enumerate(job.history, start=1):
        assert record.keys() - {"bytes_data"} == always | {"test_loss", "test_accuracy"}
        assert (record["round"], record["clients"]) == (number, ["0", "1", "2"])
        assert record["examples"] == 20 + 33 + 12
        assert record["seconds"] > 0
        assert record["bytes_up"] == sum(len(wiretap.content(number, k)) for k in range(3))
    assert len(job.history) == 2
    assert job.history[0]["bytes_data"] > (20 + 33 + 12) * 6 * 4


async def test_a_regression_has_a_test_loss_and_no_accuracy(tmp_path):
    job = Job(tmp_path, args={"classes": 1}, data={"test": "test.npz"}, train={"loss": "l2"})

    await job.run()

    assert [key for key in job.history[-1] if key.startswith("test")] == ["test_loss"]
