"""Each strategy through the whole pipeline, on numbers small enough to check with a pencil."""

import pytest

from fedq_common.errors import InvalidInput, RunFailed
from support.jobs import Job, PulledJob


@pytest.mark.parametrize(("mu", "end"), [(1, 0.19), (0, 0.2)])
async def test_fed_prox_really_pulls(tmp_path, mu, end):
    job = PulledJob(tmp_path, [[1]], strategy={"name": "fed_prox", "mu": mu})

    await job.run("train.steps=2", "train.optimizer.lr=0.1")

    assert job.values == pytest.approx([end])
    assert job.history[0]["train_loss"] == pytest.approx(
        -0.05
    )  # The data's loss alone: 0, then -0.1.


@pytest.mark.parametrize(
    ("strategy", "after_each_round"),
    [
        ({"name": "fed_adam", "server_lr": 0.1}, [0.09901, 0.23275]),
        # v is 0.01 and then 0.02; m is 0.1 and then 0.19.
        ({"name": "fed_yogi", "server_lr": 0.1}, [0.09901, 0.09901 + 0.019 / (0.02**0.5 + 0.001)]),
        ({"name": "fed_adagrad", "server_lr": 0.1}, [0.0999, 0.0999 + 0.1 / (2**0.5 + 0.001)]),
        ({"name": "fed_avg_m", "momentum": 0.5, "server_lr": 2}, [2, 2 + 3]),
        ({"name": "fed_avg_m", "momentum": 0.5, "nesterov": True}, [1.5, 1.5 + 1.75]),
    ],
    ids=lambda value: value["name"] if isinstance(value, dict) else "",
)
async def test_server_optimizers_on_a_mean_update_of_one(tmp_path, strategy, after_each_round):
    # (3·(-1) + 1·7) / 4 = 1. Each round is a new command, so the state must have been stored.
    job = PulledJob(tmp_path, [[-1], [7]], sizes=[3, 1], strategy=strategy)

    for rounds, weight in enumerate(after_each_round, 1):
        assert (await job.run(f"rounds={rounds}")).values == pytest.approx([weight], abs=1e-5)


async def test_fed_avg_g_adds_up_its_batches_and_steps_once_on_the_server(tmp_path):
    job = PulledJob(tmp_path, [[1], [3]], rounds=2, strategy="fed_avg_g")

    await job.run("train.steps=3", "train.optimizer={name='sgd', lr=0.1, momentum=0.5}")

    assert job.values == pytest.approx([0.1 * 6 + 0.1 * (0.5 * 6 + 6)])


async def test_fed_stc_ternarises_both_ways_and_owes_nothing_for_ever(tmp_path):
    job = PulledJob(tmp_path, [[4, -2, 1, 0.5]], strategy={"name": "fed_stc", "sparsity": 0.5})

    assert (await job.run()).values == [3, -3, 0, 0]
    # The residual is [1, 1, 1, 0.5], so v is [5, -1, 2, 1], and its two largest average 3.5.
    assert (await job.run("rounds=2")).values == [6.5, -3, 3.5, 0]


async def test_fed_stc_keeps_a_residual_at_the_server_too(tmp_path):
    strategy = {"name": "fed_stc", "sparsity": 0.5}
    job = PulledJob(tmp_path, [[6, 0], [0, 4]], strategy=strategy)

    # The mean is [3, 2]: it sends [3, 0]. Then [3, 2] + [0, 2]: it sends [0, 4].
    assert (await job.run()).values == [3, 0]
    assert (await job.run("rounds=2")).values == [3, 4]


@pytest.mark.parametrize(
    ("sparsity", "kept"), [(0.5, [0, 0, 2, -2]), (0.25, [0, -2, 2, -2]), (0.99, [0, 0, 0, -2])]
)
async def test_fed_stc_keeps_exactly_k_of_equals_and_at_least_one(tmp_path, sparsity, kept):
    job = PulledJob(tmp_path, [[2, -2, 2, -2]], strategy={"name": "fed_stc", "sparsity": sparsity})

    assert (await job.run()).values == kept


async def test_fed_scr_prunes_filters_then_channels_and_sends_them_later(tmp_path):
    # Rows score 1 and 0.5. Without the second row, the columns score 1 and 1/7.
    strategy = {"name": "fed_scr", "threshold": 0.5}
    job = PulledJob(tmp_path, [[7, 1, 0, 4]], shapes=[[2, 2]], strategy=strategy)

    assert (await job.run()).values == [[7, 0], [0, 0]]
    # v is [[7, 2], [0, 8]], where nothing scores as low as 0.5.
    assert (await job.run("rounds=2")).values == [[14, 2], [0, 8]]


@pytest.mark.parametrize(
    ("strategy", "pulls", "end"),
    [
        ("median", [1, 1000, 2], 2),
        ("median", [1, 1000, 2, 4], 3),
        ("trimmed_mean", [-500, 1, 2, 6, 900], 3),
        ("trimmed_mean", [1, 1000, 2], 2),
        ({"name": "trimmed_mean", "trim": 0.3}, [-9, -9, -9, 1, 2, 3, 10, 90, 90, 90], 4),
    ],
)
async def test_robust_rules_ignore_outliers_whatever_their_size(tmp_path, strategy, pulls, end):
    sizes = [1, 8] + [1] * (len(pulls) - 2)
    job = PulledJob(tmp_path, [[pull, -pull] for pull in pulls], sizes, strategy=strategy)

    assert (await job.run()).values == [end, -end]


@pytest.mark.parametrize(
    ("compression", "strategy", "end"),
    [
        # Rounds send [4, 0], then [0, 6] of [4, 6], then [8, 0] of [8, 3].
        ({"top_k": 0.5}, "fed_avg_u", [12, 6]),
        ({"top_k": 0.5}, "fed_avg_w", [12, 6]),
        ({"top_k": 0.5, "dtype": "int8"}, "fed_avg_g", [12, 6]),
        ({"top_k": 0.5, "error_feedback": False}, "fed_prox", [12, 0]),
    ],
)
async def test_top_k_feeds_back_what_it_left_out(tmp_path, compression, strategy, end):
    job = PulledJob(tmp_path, [[4, 3]], rounds=3, strategy=strategy, compression=compression)

    assert (await job.run()).values == end


@pytest.mark.parametrize(
    ("compression", "end"),
    [
        # int8 has steps of 1 here. bf16 has steps of 0.5 at 100, and holds 0.4375 exactly.
        ({"dtype": "int8"}, [400, 0]),
        ({"dtype": "int8", "error_feedback": True}, [400, 2]),
        ({"dtype": "bf16"}, [400, 1.75]),
        ({"dtype": "bf16", "error_feedback": True}, [400.5, 1.75]),
    ],
)
async def test_rounding_loses_small_parts_unless_they_are_fed_back(tmp_path, compression, end):
    job = PulledJob(tmp_path, [[100.109375, 0.4375]], rounds=4, compression=compression)

    assert (await job.run()).values == end


@pytest.mark.parametrize("tables", [{"strategy": "fed_stc"}, {"compression": {"top_k": 0.5}}])
async def test_compression_does_not_hide_an_update_that_overflowed(tmp_path, tables):
    job = PulledJob(tmp_path, [[1, 3e38]], **tables)

    with pytest.raises(RunFailed, match=r"client 0: tensor 'weights\.0' holds NaN or infinity"):
        await job.run("train.optimizer.lr=10")


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ({"strategy": {"name": "fed_prox", "nu": 1}}, "strategy: unknown key 'nu'"),
        ({"strategy": {"name": "fed_prox", "mu": -1}}, "strategy.mu: should be greater"),
        ({"strategy": {"name": "fed_stc", "sparsity": 1}}, "should be less than 1"),
        ({"strategy": {"name": "fed_scr", "sparsity": 0.5}}, "unknown key 'sparsity'"),
        ({"strategy": {"name": "fed_adagrad", "beta2": 0.5}}, "unknown key 'beta2'"),
        ({"strategy": {"name": "fed_avg_m", "momentum": 0, "nesterov": True}}, "needs a momentum"),
        ({"strategy": "fed_stc", "compression": {"dtype": "int8"}}, "compresses its own uploads"),
        ({"strategy": "median", "compression": {"top_k": 0.1}}, "would outvote the rest"),
        ({"strategy": "median", "round": {"fraction": 0.5}}, "fewer than 3 clients"),
        (
            {"strategy": "median", "round": {"clients_per_task": 2}},
            "each client's update on its own",
        ),
        ({"strategy": "fed_scr", "round": {"clients_per_task": 2}}, "travel singly"),
        ({"strategy": "fed_buff", "round": {"clients_per_task": 2}}, "one by one"),
        ({"strategy": {"name": "fed_buff", "buffer_size": 4}}, "only 3 clients train at once"),
        ({"strategy": "fed_buff", "round": {"min_clients": 3}}, "more than its buffer of 2"),
        ({"strategy": "fed_avg_g", "personal": {"layers": ["2"]}}, "would never train"),
        ({"strategy": "fed_avg_g", "train": {"keep_optimizer_state": False}}, "always keeps"),
        ({"compression": {"error_feedback": True}}, "give `top_k`, `dtype` or both"),
        ({"compression": {"dtype": "fp8"}}, "should be 'bf16' or 'int8'"),
        (
            {"personal": {"layers": ["head"]}},
            "unknown trainable layer 'head'; the choices are: 0, 2",
        ),
        ({"personal": {"batch_norm": True}}, "has no BatchNorm layer"),
        ({"personal": {"layers": ["*"]}}, "leaving none to share"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_makes_no_sense_is_refused_with_the_reason(tmp_path, tables, reason):
    job = Job(tmp_path, **tables)

    with pytest.raises(InvalidInput) as refused:
        await job.run()

    assert reason in str(refused.value)
    assert not job.out.exists()
