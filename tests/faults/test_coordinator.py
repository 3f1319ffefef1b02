import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fedq_common.errors import InvalidInput
from support import saboteur, zoo
from support.jobs import BallastJob, Job, PuppetJob
from support.processes import FEDQ, until

STATEFUL = {"optimizer": "adam", "keep_optimizer_state": True}


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("fault", "endings"),
    [
        ("kill", {-signal.SIGKILL}),
        ("disk-full", {saboteur.CLEAR_ERROR, 0}),
    ],
)
@pytest.mark.timeout(900)
@pytest.mark.slow
async def test_a_fault_at_every_single_write_costs_only_time(tmp_path, fleet, fault, endings):
    job = Job(tmp_path, [9, 8], "noisy", train=STATEFUL, data={"validation": "test.npz"})
    job.change(checkpoints={"every": 1, "keep": 1}, round={"clients_per_task": 1})
    expected = (await job.run()).bits, (job.out / "best.safetensors").read_bytes()
    expected_files = files_in(job.out)

    program = [sys.executable, "-m", "support.saboteur"]
    attempts = fleet.start(fault, job.file, tmp_path / "attempts", program=program)
    await attempts.succeeds(880)

    results = [json.loads(line) for line in attempts.stdout.splitlines()]
    assert len(results) > 50
    for result in results:
        job.out = Path(result["out"])
        assert (result["broken"] in endings, result["resumed"]) == (True, 0), attempts.stderr[
            -3000:
        ]
        assert (job.bits, (job.out / "best.safetensors").read_bytes()) == expected, result
        assert files_in(job.out) == expected_files, result


# Small weights would otherwise leave no stream behind.
STREAMING_ALL = [
    *(sys.executable, "-c"),
    "from fedq_coordinator.dispatch import enclosures; enclosures.SMALL_BYTES = 0;"
    "import runpy; runpy.run_module('fedq', run_name='__main__')",
]


async def test_killed_in_round_4_of_8_it_resumes_and_trains_nothing_twice(
    tmp_path, url, fleet, shared_broker
):
    job = PuppetJob(tmp_path, [8] * 5, rounds=3, train=STATEFUL, round={"fraction": 0.6})
    await fleet.workers(url, 2)
    await job.run(broker=url)
    expected = await job.change(rounds=8).unbroken()
    slow = expected[1][3]["clients"][-1]
    job.tell(slow, "wait", once=True)
    run = fleet.run(job, "--broker", url, program=STREAMING_ALL)
    await until(lambda: len(list((job.out / "state" / "spool").glob("train-4-*.result"))) == 2)
    run.kill()
    left_behind = [path.name for path in (job.out / "state" / "streams").iterdir()]

    resumed = fleet.run(job, "--broker", url)
    await resumed.logs("connected")
    job.release()
    await resumed.succeeds()

    assert job.bits == expected
    assert len(resumed.events("result taken from the spool")) == 2
    for client in set("01234") - {slow}:
        assert len(job.steps(client)) == sum(client in r["clients"] for r in job.history)
    assert left_behind
    queues = shared_broker.queues()
    assert not [name for name in queues if name in left_behind or run.events()[0]["run"] in name]


async def test_ctrl_c_leaves_a_usable_model_and_says_how_to_resume(tmp_path, fleet):
    job = PuppetJob(tmp_path, rounds=30)
    job.tell(0, "sleep 0.05")
    run = fleet.run(job)
    await until(lambda: len(job.history) >= 2)

    run.signal(signal.SIGINT)

    assert await run.status() == 130
    assert f"Interrupted after round {len(job.history)} of 30" in run.stderr
    assert "Run the same command again to resume" in run.stderr
    assert "Traceback" not in run.stderr
    zoo.Puppet(job.stage).load_state_dict(job.weights, strict=True)
    job.tell(0, "")
    assert (await job.run()).bits == await job.unbroken()


async def test_a_second_coordinator_on_the_same_state_is_refused(tmp_path, fleet):
    job = PuppetJob(tmp_path)
    job.tell(0, "wait")
    first = fleet.run(job)
    await until(lambda: job.steps(0))

    with pytest.raises(InvalidInput, match="another coordinator is using"):
        await job.run()

    job.release()
    await first.succeeds()
    assert job.bits == await job.unbroken()


async def test_two_runs_share_workers_and_never_mix(tmp_path, url, fleet):
    def jobs(place):
        return [
            Job(tmp_path / f"{place}-a", rounds=12, factory="noisy", train=STATEFUL),
            Job(tmp_path / f"{place}-b", rounds=12, factory="noisy", seed=1),
        ]

    shared = jobs("shared")
    runs = [fleet.run(job, "--broker", url) for job in shared]
    for run in runs:
        await run.logs("connected")

    workers = await fleet.workers(url, 2)
    for run in runs:
        await run.succeeds()

    assert [job.bits for job in shared] == [(await job.run()).bits for job in jobs("alone")]
    # One worker may have finished both before the other was ready.
    assert 2 in [len({each["run"] for each in its.events("task started")}) for its in workers]


def can_mount():
    probe = ["unshare", "--map-root-user", "--mount", "mount", "-t", "tmpfs", "none", "/mnt"]
    return shutil.which("unshare") and subprocess.run(probe, capture_output=True).returncode == 0


@pytest.mark.skipif(not can_mount(), reason="needs to mount a small tmpfs in its own namespace")
async def test_a_really_full_disk_is_a_clear_error_and_the_run_resumes(tmp_path, fleet):
    job = BallastJob(tmp_path, megabytes=1, rounds=12, checkpoints={"every": 1})
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=8m none "$0"; "$@"; s=$?; cp -r "$0/out" "$0/.."; exit $s'
    program = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, disk, *FEDQ]

    run = fleet.start("run", job.file, "--out", disk / "out", program=program)

    assert await run.status() == 1
    assert "No space left on device" in run.stderr.splitlines()[-1]
    assert "Traceback" not in run.stderr
    assert 0 < len(job.history) < 12
    assert (await job.run()).is_exact()
    assert [record["round"] for record in job.history] == list(range(1, 13))
