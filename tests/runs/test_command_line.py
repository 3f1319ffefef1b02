"""The `fedq` command as a real process."""

import asyncio
import json
import os
import pty
import shutil
import socket
import subprocess
import sys
import sysconfig
import venv
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from yarl import URL

from support.guarded import invoke
from support.jobs import Job, PuppetJob
from support.marks import needs_fashion_mnist
from support.processes import FEDQ, TESTS, environment, is_running, until

ROOT = TESTS.parent
PASSWORD = "correct-horse-battery"


def history_in(out):
    return [json.loads(line) for line in (out / "history.jsonl").read_text().splitlines()]


async def error_of(command):
    """The one message of a command that has refused its input."""
    assert await command.status() == 2, command.stderr
    (message,) = [line for line in command.stderr.splitlines() if not line.startswith("{")]
    assert command.stdout == ""
    return message


@pytest.fixture
def closed_port():
    """Bound, so that it stays ours, but not listening."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["--help"], ["run", "worker", "broker"]), (["run", "--help"], ["--out", "--set"])],
)
async def test_help_does_not_import_torch(fleet, arguments, words):
    command = fleet.start(*arguments, PYTHONPROFILEIMPORTTIME="1")

    await command.succeeds()

    imported = {line.rpartition("|")[2].strip() for line in command.stderr.splitlines()}
    assert "fedq" in imported
    assert "torch" not in imported
    assert set(words) <= set(command.stdout.split())


async def test_an_invalid_job_exits_with_2_and_one_line(tmp_path, fleet):
    job = Job(tmp_path)

    assert "epochs" in await error_of(fleet.run(job, "--set", "train.epoch=2"))
    assert "absent.toml" in await error_of(fleet.start("run", "absent.toml"))
    assert not job.out.exists()


def test_an_unreachable_broker_is_named_without_its_password(tmp_path, closed_port):
    job, address = Job(tmp_path), f"127.0.0.1:{closed_port}"
    broker = f"amqp://ada:{PASSWORD}@{address}/"

    (message,) = invoke(
        "run", job.file, "--out", job.out, status=2, FEDQ_BROKER=broker
    ).splitlines()

    assert address in message
    assert PASSWORD not in message
    assert not job.out.exists()


async def test_a_wrong_password_is_refused_and_not_shown(tmp_path, url, refusal):
    wrong = URL(url).with_password(PASSWORD)

    message = await refusal(Job(tmp_path), broker=str(wrong))

    assert f"{wrong.host}:{wrong.port}" in message
    assert PASSWORD not in message


def test_cuda_with_no_gpu_is_an_error(tmp_path, pretend_gpu):
    job = Job(tmp_path)
    pretend_gpu.change(names=[])

    (message,) = invoke("run", job.file, "--out", job.out, "--device=cuda", status=2).splitlines()

    assert "--device cuda" in message
    assert not job.out.exists()


async def test_logs_say_what_is_awaited_and_where_but_never_the_password(tmp_path, url, fleet):
    job = Job(tmp_path, round={"clients_per_task": 1})
    run = fleet.run(job, "--broker", url, "--log-level=debug")
    await run.logs("no worker is serving site pool")
    worker = fleet.worker(url, "--log-level=debug")

    await run.succeeds()

    for command in (run, worker):
        for line in command.stderr.splitlines():
            assert json.loads(line).keys() >= {"run", "round", "task", "client", "level"}
    done, started = run.events("round done"), worker.events("task started")
    assert [line["round"] for line in done] == [1, 2]
    assert {(line["round"], line["client"]) for line in started} == {
        (0, None),  # The survey.
        *((number, client) for number in (1, 2) for client in "012"),
    }
    assert all(line["run"] and line["task"] for line in started)
    assert len({line["run"] for line in (*done, *started)}) == 1

    password = URL(url).password
    assert password not in run.stdout + run.stderr + worker.stdout + worker.stderr
    for path in filter(Path.is_file, job.out.rglob("*")):
        assert password.encode() not in path.read_bytes(), path


@pytest.mark.processes
async def test_a_terminal_shows_a_progress_bar_and_then_a_summary(tmp_path):
    job = PuppetJob(tmp_path, [8] * 4, rounds=1, data={"test": "test.npz"})
    await job.run()
    job.change(rounds=2).tell(0, "wait")
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    screen = bytearray()

    def shows(text):
        with suppress(OSError):  # Nothing new, or the command has ended.
            screen.extend(os.read(ours, 2**16))
        return text.encode() in screen

    command = [*FEDQ, "run", job.file, "--out", job.out, "--device=cpu"]
    variables = environment(TERM="xterm", COLUMNS="120", NO_COLOR="1")
    run = await asyncio.create_subprocess_exec(
        *command, stdin=theirs, stdout=theirs, stderr=theirs, env=variables
    )
    try:
        (record,) = job.history
        figures = [f"loss {record['train_loss']:.4g}", f"accuracy {record['test_accuracy']:.2%}"]
        await until(lambda: all(map(shows, ["round 2/2", *figures, "left"])))
        job.release()
        await until(lambda: shows("Finished round 2 of 2") and shows("model.safetensors"))
        assert await run.wait() == 0
    finally:
        with suppress(ProcessLookupError):
            run.kill()
        os.close(ours)
        os.close(theirs)
    assert not shows('"event"')


def copy_of_example(name, folder):
    leftovers = shutil.ignore_patterns("runs", "*.npz", "__pycache__")
    return shutil.copytree(ROOT / "examples" / name, folder / name, ignore=leftovers)


@pytest.fixture
def installed(tmp_path):
    """The programs of a new environment that holds a wheel of fedq and borrows its dependencies."""
    pip, home = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "venv"
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("fedq-*.whl")
    venv.create(home, symlinks=True)
    install = ["--python", home / "bin" / "python", "install", "--no-deps", wheel]
    subprocess.run([*pip, *install], check=True)
    # A folder added in this way has its own .pth files skipped, and so the link to the checkout.
    borrowed = [path for path in sys.path if Path(path).name == "site-packages"]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    return home / "bin"


async def test_a_wheel_outside_the_checkout_learns_the_digits_example(tmp_path, fleet, installed):
    example = copy_of_example("digits", tmp_path)
    subprocess.run([installed / "python", example / "prepare.py"], check=True)

    run = fleet.start("run", example / "job.toml", program=[installed / "fedq"], PYTHONPATH="")
    await run.succeeds()

    accuracy = history_in(example / "runs" / "job")[-1]["test_accuracy"]
    assert accuracy > 0.9
    assert f"{accuracy:.2%}" in run.stdout
    where = [installed / "python", "-I", "-c", "import fedq; print(fedq.__file__)"]
    assert subprocess.check_output(where, text=True).startswith(str(installed.parent))


@needs_fashion_mnist
async def test_fashion_mnist_on_a_local_broker_reaches_82_percent_and_cleans_up(tmp_path, fleet):
    example = copy_of_example("fashion_mnist", tmp_path)
    run = fleet.start("run", example / "job.toml", "--broker", "local")
    family = {}

    while not run.has_ended():
        for process in run.descendants():
            with suppress(psutil.NoSuchProcess):
                family[process] = process.cmdline() or family.get(process, [])
        await asyncio.sleep(0.5)

    await run.succeeds()
    history = history_in(example / "runs" / "job")
    assert [record["examples"] for record in history] == [60_000] * 5
    assert history[-1]["test_accuracy"] >= 0.82
    assert sum("worker" in command for command in family.values()) == 2
    assert any("beam" in command[0] for command in family.values() if command)
    await until(lambda: not any(map(is_running, family)), seconds=20)
