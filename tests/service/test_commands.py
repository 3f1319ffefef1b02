"""The commands that call a service."""

import json
import signal

import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from typer.testing import CliRunner

import fedq
from fedq._cli import app
from support.cluster import stored_bytes, wait_for
from support.jobs import Job


@pytest.fixture
def command(cluster):
    def invoke(*arguments, user="ada", status=0):
        words = [*map(str, arguments), *([] if "--timeout" in arguments else ["--timeout=120"])]
        result = CliRunner().invoke(app, words, env={"FEDQ_BROKER": cluster.url(user)})
        assert result.exit_code == status, (result.output, result.exception)
        if status:
            return result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return invoke


async def test_a_submitted_job_gives_the_bits_of_fedq_run(command, cluster, tmp_path):
    job = Job(
        tmp_path / "pets",
        factory="noisy",
        data={"test": "test.npz"},
        strategy={"name": "scaffold"},
        checkpoints={"every": 1},
    )
    expected, before = (await job.run()).bits, stored_bytes(cluster.state)

    status = command("submit", job.file, "--watch", "--json")

    run, job.out = status["id"], tmp_path / "exported"
    assert (status["state"], status["name"], status["owner"]) == ("finished", "pets", "ada")
    assert len(command("export", run, "--out", job.out, "--json")) == 6
    assert job.bits == expected
    assert status["history"] == job.history
    assert load_file(job.out / "checkpoints/round-00001.safetensors").keys() == job.weights.keys()
    (job.out / "history.jsonl").write_text("mine")
    assert "history.jsonl exists" in command("export", run, "--out", job.out, status=2)
    command("export", run, "--out", job.out, "--overwrite")
    assert job.bits == expected
    command("delete", run)
    assert stored_bytes(cluster.state) == before
    assert "there is no run" in command("status", run, status=2)


async def test_a_model_is_exported_from_a_folder_or_from_the_service(command, tmp_path):
    job = await Job(tmp_path / "job", checkpoints={"every": 1}).run()
    run = command("submit", job.file, "--watch", "--json")["id"]
    x = job.clients[0][0]
    expected = fedq.load(job.out, 1)(torch.tensor(x)).detach()

    for name, source in {"folder": job.out, "service": run}.items():
        out = tmp_path / name
        (file,) = command("export", source, "--format=onnx", "--model=1", "--out", out, "--json")

        (scores,) = onnxruntime.InferenceSession(file).run(None, {"x": x})
        assert_close(torch.tensor(scores), expected)
    refusal = command("export", run, "--format=peft", "--out", tmp_path / "no", status=2)
    assert "is for a model with adapters" in refusal


def test_a_run_is_listed_stopped_and_resumed(command, tmp_path):
    name = "[red]long\x1b[2J"
    run = command("submit", Job(tmp_path).file, "--set=rounds=100000", "--name", name).strip()

    wait_for(lambda: command("status", run, "--json")["round"])
    (row,) = [line for line in command("runs").splitlines() if line.startswith(run)]
    assert row.split()[1:5] == [r"[red]long\x1b[2J", "train", "ada", "running"]
    assert "bob may not" in command("stop", run, user="bob", status=2)
    stopped = command("stop", run, "--json")
    assert stopped["state"] == "stopped"
    assert "train_loss=" in command("status", run)
    assert "was stopped" in command("status", run, "--watch", status=1)

    command("resume", run)

    wait_for(lambda: command("status", run, "--json")["round"] > stopped["round"])
    command("stop", run, user="ops")
    (listed,) = [each for each in command("runs", "--json", user="ops") if each["id"] == run]
    assert (listed["name"], listed["state"], listed["rounds"]) == (name, "stopped", 100_000)


def test_a_worker_that_misses_the_roll_call_holds_up_no_other(command, cluster):
    frozen, other, _ = cluster.workers

    def pool():
        return command("workers", "--json")[0]

    wait_for(lambda: len(pool()["workers"]) == 2)
    frozen.signal(signal.SIGSTOP)
    try:
        rolls = [pool() for _ in range(3)]
    finally:
        frozen.signal(signal.SIGCONT)

    for roll in rolls:
        assert roll["connected"] == 2
        assert [each["id"] for each in roll["workers"]] == [other.events("ready")[0]["worker"]]


def test_every_live_worker_is_listed(command, cluster):
    ids = [worker.events("ready")[0]["worker"] for worker in cluster.workers]

    def listed():
        sites = command("workers", "--json")
        return {site["site"]: {each["id"] for each in site["workers"]} for site in sites}

    wait_for(lambda: listed() == {"pool": {*ids[:2]}, "north": {ids[2]}, "south": set()})
    header, first, *_, last = map(str.split, command("workers").splitlines())
    assert (header[-1], first[-1], last) == ("TIER", "eager", ["south", "none"])
