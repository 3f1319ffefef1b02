"""With the trainer in a process of its own, as it always is on a GPU."""

import numpy as np
import pytest
from structlog.testing import capture_logs
from torch.testing import assert_close

from fedq_common.errors import RunFailed
from support.guarded import invoke
from support.jobs import Job, examples

pytestmark = pytest.mark.processes


def job_of(folder, factory, sizes=(20,), **args):
    model = {"factory": f"support.gpu_models:{factory}", "args": args, "form": "recipe"}
    return Job(folder, sizes, model=model)


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("waits", "a capture broke"),
        pytest.param("crashes", "the trainer process died", marks=pytest.mark.slow),
        pytest.param("hangs", "training hung", marks=pytest.mark.slow),
    ],
)
async def test_after_a_failed_capture_the_run_goes_on_eagerly(tmp_path, any_gpu, how, reason):
    on_cpu = await job_of(tmp_path / "cpu", "FailsInACapture", how="not").run()
    job = job_of(tmp_path / "gpu", "FailsInACapture", how=how)

    with capture_logs() as logs:
        await job.run(*["round.stall_timeout=20"] * (how == "hangs"), device="cuda")

    (warning,) = [line for line in logs if line["log_level"] == "warning"]
    assert warning["tier"] == "eager"
    assert reason in warning["reason"]
    assert_close(job.weights, on_cpu.weights, atol=1e-5, rtol=1e-5)


async def test_a_bad_index_fails_the_run_with_its_cause_and_kills_nothing_else(tmp_path, any_gpu):
    job, (x, y) = job_of(tmp_path, "LooksUp"), examples(20)
    job.save("0.npz", np.where(np.arange(20)[:, None] == 9, 99, x), y)

    with pytest.raises(
        RunFailed, match=r"device-side assert .* such as a token id, is out of range"
    ):
        await job.run(device="cuda", capture=False)


async def test_capture_off_reaches_the_workers_of_a_run(tmp_path, pretend_gpu, url, fleet):
    run = fleet.run(Job(tmp_path, rounds=1), f"--broker={url}", "--workers=1", "--capture=off")

    await run.succeeds()

    (ready,) = run.events("ready")
    assert (ready["device"], ready["tier"]) == ("Pretend GPU", "eager")
    assert not pretend_gpu.replays


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["worker", "--lanes=4"], "--lanes 4 needs captured steps"),
        (["run", "JOB"], "--capture is for workers that this command starts"),
    ],
)
def test_capture_off_is_never_ignored(tmp_path, words, complaint):
    words = [Job(tmp_path).file if word == "JOB" else word for word in words]

    assert complaint in invoke(*words, "--capture=off", "--broker=amqp://127.0.0.1:1", status=2)


@pytest.mark.slow
async def test_a_run_whose_workers_cannot_use_the_gpu_says_why_and_stops(
    tmp_path, pretend_gpu, url, fleet
):
    pretend_gpu.change(fault="old driver")

    run = fleet.run(Job(tmp_path), f"--broker={url}", "--workers=1", "--device=cuda")

    assert await run.status() == 2
    assert run.stderr.count("cuda:0 cannot be used: The NVIDIA driver") == 1
    assert "Traceback" not in run.stderr
