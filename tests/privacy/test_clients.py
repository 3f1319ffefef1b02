"""Client-level privacy: one clip, one noise, and a sample that nobody knows."""

import numpy as np
import pytest
from scipy import stats

from fedq_common.errors import InvalidInput
from fedq_coordinator.rounds import tasks
from fedq_coordinator.state.store import StoredRun
from support.jobs import Job, PulledJob
from support.privacy import NOISY, QUIET, rdp_epsilon

CLIENT = {"unit": "client"}


@pytest.fixture
def samples(monkeypatch):
    drawn, sample = [], tasks.sample_clients
    monkeypatch.setattr(tasks, "sample_clients", lambda run: drawn.append(sample(run)) or drawn[-1])
    return drawn


@pytest.mark.parametrize("strategy", ["fed_avg_w", "fed_avg_u", "fed_avg_g"])
async def test_an_update_is_clipped_as_a_whole(tmp_path, strategy):
    job = PulledJob(tmp_path, [[3, 4]], shapes=[[1], [1]], privacy=QUIET | CLIENT, rounds=2)

    await job.change(strategy={"name": strategy}).run()

    moved = [job.weights[f"weights.{index}"].item() / 2 for index in (0, 1)]
    assert moved == pytest.approx([0.6, 0.8], abs=1e-5)


async def test_clients_count_equally_and_a_small_update_is_left_alone(tmp_path):
    job = PulledJob(tmp_path, [[30, 40], [0.1, 0]], [1, 7], privacy=QUIET | CLIENT)

    assert (await job.run()).values == pytest.approx([0.35, 0.4], abs=1e-5)


async def test_noise_is_added_once_to_the_mean_of_ten(tmp_path):
    privacy = NOISY | CLIENT | {"noise_multiplier": 1}

    job = await PulledJob(tmp_path, [[0] * 20_000] * 10, privacy=privacy).run()

    assert stats.kstest(job.values, "norm", (0, 0.1)).pvalue > 1e-9
    assert stats.kstest(job.values, "norm", (0, 0.05)).pvalue < 1e-9


async def test_the_divisor_is_fixed_and_the_history_hides_who_was_drawn(tmp_path, samples):
    job = PulledJob(
        tmp_path, [[1]] * 4, privacy=QUIET | CLIENT, rounds=70, round={"fraction": 0.25}
    )

    await job.run()

    assert len(samples) == 70
    assert {0, 1, 2} <= set(map(len, samples))
    assert job.values == pytest.approx([sum(map(len, samples)) / (0.25 * 4)], abs=1e-3)
    assert set(job.history[-1]) == {"round", "seconds", "epsilon"}


async def test_a_target_is_calibrated_for_the_rate_at_which_clients_are_drawn(tmp_path, samples):
    privacy = CLIENT | {"epsilon": 3.0, "delta": 1e-5, "accountant": "rdp"}
    tables = {"privacy": privacy, "rounds": 2, "round": {"fraction": 0.25}}
    jobs = [await PulledJob(tmp_path / n, [[0] * 9000] * 40, **tables).run() for n in "ab"]

    noise = np.std(jobs[0].values) / 2**0.5 * 10
    assert rdp_epsilon((noise * 1.05, 0.25, 2)) < 3 < rdp_epsilon((noise * 0.95, 0.25, 2))
    assert 2.97 < jobs[0].history[-1]["epsilon"] <= 3
    assert samples[:2] != samples[2:]


async def test_a_crash_before_the_commit_releases_nothing_and_redraws_nobody(
    tmp_path, monkeypatch, samples
):
    job = PulledJob(tmp_path, [[1]] * 30, privacy=NOISY | CLIENT, round={"fraction": 0.5})
    lost = []

    def crash(run, commit, environments):
        lost.append(commit.head.weights.sha256)
        raise SystemError("the power went")

    with monkeypatch.context() as crashing:
        crashing.setattr(StoredRun, "commit", crash)
        with pytest.raises(SystemError):
            await job.run()
    assert not job.history
    assert not (job.out / "model.safetensors").exists()

    await job.run()

    assert samples[0] == samples[1]
    assert [each["epsilon"] for each in job.history] == [pytest.approx(rdp_epsilon((2, 0.5, 1)))]
    assert not (job.out / "state" / "blobs" / lost[0]).exists()


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"strategy": {"name": "median"}}, "median looks at each client's update"),
        ({"strategy": {"name": "scaffold"}}, "control without noise"),
        ({"strategy": {"name": "fed_buff"}}, "not a random sample"),
        ({"personal": {"layers": ["2"]}}, "personal layers would be released without noise"),
        ({"round": {"deadline": 5}}, "remove round.deadline"),
        ({"privacy": {"metric_epsilon": 1}}, 'need unit = "record"'),
        ({"model": {"factory": "support.zoo:normed"}}, "BatchNorm1d"),
    ],
)
async def test_what_would_release_something_unnoised_is_refused(tmp_path, tables, message):
    with pytest.raises(InvalidInput, match=message):
        await Job(tmp_path, privacy=NOISY | CLIENT).change(**tables).run()
