"""Checkpoints, the best model and early stopping."""

import numpy as np
import pytest
from safetensors.torch import load_file

from support.curios import Scripted
from support.jobs import Job, PulledJob


def scripted(folder, losses, accuracies=None, **tables):
    """A job with these validation scores, whose one weight is the number of its round."""
    args = {"losses": losses, "accuracies": accuracies or [0.5] * len(losses)}
    train = {"loss": "support.curios:scripted_loss", "optimizer": {"name": "sgd", "lr": 1}}
    job = Job(folder, [1], train=train, data={"validation": "held.npz"}, rounds=len(losses))
    job.save("held.npz", np.tile(np.arange(0.05, 1, 0.1)[:, None], 6), np.zeros(10, int))
    return job.change(model={"factory": "support.curios:Scripted", "args": args}, **tables)


def round_in(path):
    model = Scripted([], [])
    model.load_state_dict(load_file(path), strict=True)
    return model.steps.item()


def checkpoints(job):
    files = (job.out / "checkpoints").glob("*")
    return {path.name: load_file(path)["weights.0"].item() for path in files}


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, []),
        ({"every": 2}, [2, 4, 6]),
        ({"every": 2, "keep": 2}, [4, 6]),
        ({"every": 1, "keep": 1}, [7]),
    ],
)
async def test_the_latest_checkpoints_are_kept_each_with_its_rounds_model(tmp_path, settings, kept):
    job = await PulledJob(tmp_path, [[1]], rounds=7, checkpoints=settings).run()

    assert checkpoints(job) == {f"round-{number:05}.safetensors": number for number in kept}
    assert job.values == [7]
    assert not (job.out / "best.safetensors").exists()


async def test_retention_goes_on_across_a_resume(tmp_path):
    job = await PulledJob(tmp_path, [[1]], rounds=5, checkpoints={"every": 2, "keep": 2}).run()

    await job.change(rounds=9).run()

    assert sorted(checkpoints(job).values()) == [6, 8]


@pytest.mark.parametrize(
    ("choice", "best"),
    [({}, 2), ({"best": "validation_loss"}, 2), ({"best": "validation_accuracy"}, 3)],
)
async def test_the_best_model_is_the_best_by_the_chosen_metric(tmp_path, capsys, choice, best):
    job = scripted(tmp_path, [0.9, 0.5, 0.6, 0.7], [0.2, 0.4, 0.8, 0.6], checkpoints=choice)

    await job.run()

    assert round_in(job.out / "best.safetensors") == best
    assert round_in(job.out / "model.safetensors") == 4
    assert f"round {best}," in capsys.readouterr().out


async def test_the_best_model_is_remembered_across_a_resume(tmp_path):
    job = await scripted(tmp_path, [0.5, 0.9, 0.6, 0.7], rounds=2).run()

    await job.change(rounds=4).run()

    assert round_in(job.out / "best.safetensors") == 1


async def test_a_loss_that_is_not_finite_is_null_and_never_the_best(tmp_path):
    job = await scripted(tmp_path, [1e39, 0.7, 1e39]).run()

    assert [r["validation_loss"] for r in job.history] == [None, pytest.approx(0.7), None]
    assert round_in(job.out / "best.safetensors") == 2


async def test_a_run_stops_when_its_patience_ends_and_stays_stopped(tmp_path, capsys):
    losses = [0.9, 0.7, 0.71, 0.72]
    job = await scripted(tmp_path, losses, rounds=100, early_stopping={"patience": 2}).run()

    assert [record["validation_loss"] for record in job.history] == pytest.approx(losses)
    assert round_in(job.out / "best.safetensors") == 2
    assert round_in(job.out / "model.safetensors") == 4
    assert "early after round 4 of 100" in capsys.readouterr().out
    stopped = job.bits
    assert (await job.change(rounds=200).run()).bits == stopped


@pytest.mark.parametrize(
    ("losses", "min_delta", "last"),
    [
        pytest.param([0.9, 1, 0.8, 1, 1, 0.1], 0, 5, id="an-improvement-renews-patience"),
        pytest.param([0.5, 0.5, 0.5, 0.1], 0, 3, id="a-tie-is-none"),
        pytest.param([0.9, 0.89, 0.88, 0.1], 0.05, 3, id="nor-is-less-than-min-delta"),
        pytest.param([0.9, 0.87, 0.84, 0.81, 0.78], 0.05, 5, id="small-gains-add-up"),
    ],
)
async def test_what_counts_as_an_improvement(tmp_path, losses, min_delta, last):
    job = scripted(tmp_path, losses, early_stopping={"patience": 2, "min_delta": min_delta})

    assert len((await job.run()).history) == last


async def test_early_stopping_follows_the_chosen_metric_across_a_resume(tmp_path):
    job = scripted(tmp_path, [0.9, 0.8, 0.7, 0.6, 0.5], [0.2, 0.6, 0.4, 0.5, 0.9], rounds=3)
    job.change(early_stopping={"patience": 2}, checkpoints={"best": "validation_accuracy"})
    await job.run()

    await job.change(rounds=5).run()

    assert [record["validation_accuracy"] for record in job.history] == [0.2, 0.6, 0.4, 0.5]
