"""The mean of a round, against hand arithmetic."""

import numpy as np
import pytest
import torch

from fedq_common.errors import RunFailed
from support import zoo
from support.jobs import Job, PulledJob
from support.stand_in import run_against

SINGLY = {"clients_per_task": 1}


async def test_running_statistics_are_averaged_and_start_the_next_round(tmp_path):
    job, starts = Job(tmp_path, [100, 300], "normed", round=SINGLY), {}

    async def play(turn):
        starts[turn.task.round] = turn.weights["1.running_mean"].tolist()
        mean = torch.full([8], {"0": 0.0, "1": 4.0}[turn.client])
        await turn.answer(turn.weights | {"1.running_mean": mean})

    await run_against(job, play)

    assert starts == {1: [0] * 8, 2: [3] * 8}
    assert job.weights["1.running_mean"].tolist() == [3] * 8


async def test_a_batch_counter_stays_a_scalar_int64_and_takes_the_largest(tmp_path):
    job = await Job(tmp_path, [3 * 8, 4 * 8], "normed", rounds=1).run()

    counter = job.weights["1.num_batches_tracked"]
    assert (counter.dtype, counter.shape, counter.item()) == (torch.int64, (), 4)
    zoo.normed().load_state_dict(job.weights, strict=True)


async def test_weights_and_losses_count_by_examples_and_not_by_batches(tmp_path):
    train = {"loss": "l2", "batch_size": 32}
    job = Job(tmp_path, [33, 64], "Scalar", rounds=1, train=train, round=SINGLY)

    async def play(turn):
        value = {"0": 0.0, "1": 97.0}[turn.client]
        await turn.answer({"weight": torch.tensor([value])}, loss=value)

    await run_against(job, play)

    assert job.weights["weight"].item() == 64
    assert job.history[0]["train_loss"] == pytest.approx(64)


@pytest.mark.parametrize("clients_per_task", [1, 4])
async def test_an_empty_client_among_others_has_no_weight(tmp_path, clients_per_task):
    job = PulledJob(tmp_path, [[1], [100], [5]], sizes=[1, 0, 3])

    await job.change(round={"clients_per_task": clients_per_task}).run()

    assert job.values == [4]
    assert job.history[0]["examples"] == 4


async def test_a_round_of_only_empty_clients_fails_and_changes_nothing(tmp_path):
    job = PulledJob(tmp_path, [[1]] * 8, [1] * 7 + [0], rounds=200, round={"fraction": 0.125})

    with pytest.raises(RunFailed, match="0 examples") as failure:
        await job.run()

    done = len(job.history)
    assert f"round {done + 1} " in str(failure.value)
    assert job.values == [done]


@pytest.mark.parametrize("clients_per_task", [512, pytest.param(1, marks=pytest.mark.slow)])
async def test_a_thousand_bfloat16_ones_average_to_exactly_one(tmp_path, clients_per_task):
    job = Job(tmp_path, [], "Scalar", {"start": 1.0, "dtype": "bfloat16"}, rounds=1)
    job.save("all.npz", np.zeros((1000, 1)), np.ones(1000))
    job.change(data={"train": "all.npz", "clients": 1000}, train={"loss": "l2"})

    await job.change(round={"clients_per_task": clients_per_task}).run()

    assert len(job.history[0]["clients"]) == 1000
    weight = job.weights["weight"]
    assert (weight.dtype, weight.item()) == (torch.bfloat16, 1)
