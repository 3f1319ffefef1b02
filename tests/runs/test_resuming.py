"""What the same command does with an --out that is not empty."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from fedq_common.errors import InvalidInput, RunFailed
from fedq_coordinator.state.store import open_store
from support import oracle, zoo
from support.jobs import Job, PuppetJob, examples
from support.processes import TESTS

MODEL = """
from layers import hidden
from torch import nn

def build():
    return nn.Sequential(hidden(), nn.Tanh(), nn.Linear(8, 3))
"""
LAYERS = """
from torch import nn

def hidden():
    return nn.Linear(6, 8)
"""
STORED_RUNS = sorted(path for path in TESTS.glob("fixtures/format-*/*") if path.is_dir())


def self_contained(folder):
    """A job with its model's source, its first weights and its data all in one folder."""
    job = Job(folder, model={"factory": "model:build"}, data={"test": "test.npz"})
    (folder / "model.py").write_text(MODEL)
    (folder / "layers.py").write_text(LAYERS)
    oracle.start_from(job, zoo.mlp())
    return job


def found_in(folder):
    job = Job.__new__(Job)
    job.folder, job.file, job.out = folder, folder / "job.toml", folder / "out"
    return job


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


async def test_raising_rounds_goes_on_to_the_bits_of_an_unbroken_run(tmp_path):
    train = {"steps": 2, "optimizer": "adam", "keep_optimizer_state": True}
    job = PuppetJob(tmp_path, train=train, round={"fraction": 0.67}, data={"test": "test.npz"})
    job.change(train={"schedule": {"name": "cosine", "rounds": 4}})
    earlier = (await job.run()).history

    await job.change(rounds=5).run()

    assert job.history[:2] == earlier
    assert sum(len(job.steps(client)) for client in range(3)) == 5 * 2 * 2
    assert job.bits == await job.unbroken()


async def test_a_finished_run_trains_nothing_and_writes_lost_outputs_again(tmp_path):
    job = await PuppetJob(tmp_path).run()
    before = job.bits, job.history, job.steps(0)
    (job.out / "model.safetensors").unlink()
    (job.out / "history.jsonl").write_text('{"round": 1, "cli')

    await job.run()

    assert (job.bits, job.history, job.steps(0)) == before


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["train.optimizer.lr=0.25"], ["train.optimizer.lr", "0.1", "0.25"]),
        (["rounds=1"], ["rounds was 2"]),
        (["seed=7", "train.batch_size=5", "rounds=3"], ["seed", "train.batch_size"]),
        (["strategy.name=fed_avg_u"], ["strategy", "fed_avg_w", "fed_avg_u"]),
        (["model.args.width=9"], ["model.args.width"]),
        (["data.validation=test.npz"], ["data.validation"]),
        (['data.train=["1.npz", "0.npz", "2.npz"]'], ["data.train"]),
    ],
)
async def test_a_changed_key_is_refused_by_name(tmp_path, refusal, overrides, words):
    job = await Job(tmp_path).run()

    message = await refusal(job, *overrides)

    assert [word for word in words if word not in message] == [], message


CHANGES = {
    "training data": (lambda job: job.save("1.npz", *examples(33, seed=8)), "data.train"),
    "test data": (lambda job: job.save("test.npz", *examples(50, seed=8)), "data.test"),
    "first weights": (lambda job: oracle.start_from(job, zoo.mlp()), "model.weights"),
    "model": (lambda job: edit(job.folder / "model.py", "Tanh", "Sigmoid"), "model.factory"),
    "its import": (lambda job: edit(job.folder / "layers.py", "8)", "8, True)"), "model.factory"),
}


@pytest.mark.parametrize(("change", "key"), CHANGES.values(), ids=list(CHANGES))
async def test_changed_content_is_refused_under_its_key(tmp_path, refusal, change, key):
    job = await self_contained(tmp_path).run()

    change(job)

    assert f"{key}: " in await refusal(job, "rounds=3")


async def test_a_moved_folder_resumes(tmp_path, forget_users_modules):
    job = await self_contained(tmp_path / "here").run()
    unbroken = found_in(shutil.copytree(job.folder, tmp_path / "twin"))
    shutil.rmtree(unbroken.out)
    moved, earlier = found_in(tmp_path / "über there"), job.history
    job.folder.rename(moved.folder)

    for each in (moved, unbroken):
        forget_users_modules()
        await each.run("rounds=4")

    assert moved.history[:2] == earlier
    assert moved.bits == unbroken.bits


async def test_a_run_with_no_committed_round_is_replaced(tmp_path):
    job = PuppetJob(tmp_path)
    job.tell(2, "raise", once=True)
    with pytest.raises(RunFailed):
        await job.run()

    await job.change(train={"batch_size": 4}).run()

    assert job.bits == await job.unbroken()


@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "best.safetensors", "history.jsonl", "checkpoints/a.pt", "state/a.txt"],
)
async def test_someone_elses_file_in_out_is_not_overwritten(tmp_path, refusal, name):
    job = Job(tmp_path)
    (job.out / name).parent.mkdir(parents=True)
    (job.out / name).write_text("a month of work")

    assert name.partition("/")[0] in await refusal(job)


async def test_files_that_fedq_has_no_use_for_may_lie_in_out(tmp_path):
    job = Job(tmp_path)
    job.out.mkdir()
    (job.out / "notes.txt").write_text("mine")

    assert len((await job.run()).history) == 2
    assert (job.out / "notes.txt").read_text() == "mine"


async def test_a_folder_from_a_newer_fedq_is_refused_and_left_as_it_is(tmp_path, refusal):
    job = await Job(tmp_path).run()
    with closing(sqlite3.connect(job.out / "state" / "fedq.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")

    assert "format 99" in await refusal(job, "rounds=3")


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize("damage", [flip_last_bit, lambda path: path.unlink()], ids=["bit", "gone"])
async def test_any_damaged_blob_is_named_and_the_run_resumes_once_it_is_restored(
    tmp_path, refusal, damage
):
    job = PuppetJob(tmp_path, train={"optimizer": "adam", "keep_optimizer_state": True})
    await job.run()
    blobs = list((job.out / "state" / "blobs").iterdir())
    assert len(blobs) == 7  # The weights, and each client's data and state.
    job.change(rounds=3)

    for blob in blobs:
        backup = blob.read_bytes()
        damage(blob)
        assert blob.name in await refusal(job)
        blob.write_bytes(backup)

    assert (await job.run()).bits == await job.unbroken()


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda content: b"x" * len(content), id="overwritten"),
        pytest.param(lambda content: content[: len(content) // 2], id="cut-short"),
        pytest.param(
            lambda content: content[:4096].ljust(len(content), b"\0"),
            id="pages-lost",
        ),
    ],
)
async def test_a_damaged_database_is_named(tmp_path, refusal, damage):
    job = await Job(tmp_path).run()
    database = job.out / "state" / "fedq.sqlite"
    database.write_bytes(damage(database.read_bytes()))

    assert "fedq.sqlite" in await refusal(job, "rounds=3")


def test_there_are_stored_runs_to_resume():
    assert STORED_RUNS


@pytest.mark.parametrize("stored", STORED_RUNS, ids=lambda path: "/".join(path.parts[-2:]))
async def test_a_folder_of_every_format_opens_and_resumes(tmp_path, stored):
    job = found_in(shutil.copytree(stored, tmp_path / "copy"))
    earlier = job.history

    await job.run("rounds=4")

    assert job.history[:2] == earlier
    assert [record["round"] for record in job.history] == [1, 2, 3, 4]
    # Another kind of CPU rounds differently.
    assert_close(job.weights, load_file(stored / "after-4.safetensors"), rtol=1e-4, atol=1e-5)


async def test_a_resume_may_change_how_long_a_round_waits_and_for_whom(tmp_path):
    job = await Job(tmp_path / "changed").run()

    await job.run("rounds=3", "round={deadline=500, min_clients=2, stall_timeout=99}")

    assert job.bits == (await Job(tmp_path / "whole", rounds=3).run()).bits
    with open_store(job.out / "state") as store:
        waiting = store.find_run().plan.job.round
    assert (waiting.deadline, waiting.min_clients, waiting.stall_timeout) == (500, 2, 99)
    assert not list(job.out.glob("state/*-shm"))
    with pytest.raises(InvalidInput, match="min_clients is 9"):
        await job.run("rounds=4", "round.min_clients=9")
