"""`--mlflow`, against a real MLflow store that MLflow's own client reads back."""

import asyncio
import socket
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file
from structlog.testing import capture_logs

import fedq
from fedq._run.command import run_job
from fedq._run.job_file import load_job
from fedq._run.local_cluster import ClusterSettings
from fedq._run.watching import Watch
from fedq_common.errors import InvalidInput, RunFailed
from fedq_coordinator.monitoring.monitor import Monitor
from fedq_coordinator.tracking import contents, tracker
from support import zoo
from support.jobs import Job, PuppetJob
from support.learning import QUIET, records
from support.processes import until

pytestmark = [pytest.mark.processes, pytest.mark.xdist_group("mlflow")]


class Store:
    def __init__(self, folder):
        from mlflow import MlflowClient

        self.file, self.uri = folder / "mlflow.db", f"sqlite:///{folder}/mlflow.db"
        self.client = MlflowClient(self.uri)
        self.experiment = self.client.create_experiment("fedq", str(folder / "artifacts"))

    def runs(self, name):
        return self.client.search_runs([self.experiment], f"run_name = '{name}'")

    def run(self, name):
        (run,) = self.runs(name)
        return run

    def curve(self, run, key):
        points = self.client.get_metric_history(run.info.run_id, key)
        return sorted((point.step, point.value) for point in points)

    def files(self, run):
        return {file.name: file for file in Path(run.info.artifact_uri).iterdir()}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.delenv("MLFLOW_EXPERIMENT_NAME", raising=False)
        yield Store(tmp_path_factory.mktemp("mlflow"))


@pytest.fixture(autouse=True)
def _no_hurry(monkeypatch):
    monkeypatch.setattr(tracker, "_CLOSE_SECONDS", 200)
    monkeypatch.setattr(tracker, "_RETRY_SECONDS", 0.1)


async def run_tracked(job, its_tracker):
    watch = Watch(Monitor(), [])
    watch.monitor.tracker = its_tracker
    cluster = ClusterSettings(None, None, "cpu", "warning")
    await run_job(load_job(job.file, []), job.file, job.out, cluster, watch)


def curve_in(history, key):
    return [(record["round"], record[key]) for record in history]


async def test_a_killed_and_extended_run_is_one_copy_with_each_point_once(store, tmp_path, fleet):
    job = PuppetJob(tmp_path / "killed", data={"test": "test.npz"}, evaluate={"metrics": ["f1"]})
    await job.run()
    job.tell(1, "wait")
    command = fleet.run(job.change(rounds=4), f"--mlflow={store.uri}", "--device=cpu")
    await until(lambda: any("fedq.rounds_logged" in run.data.tags for run in store.runs("killed")))
    (child,) = (each for each in command.descendants() if "mlflow" in each.cmdline()[-1])
    command.kill()
    job.release()
    await until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    copy = store.run("killed").info.run_id
    store.client.delete_tag(copy, "fedq.rounds_logged")  # As if killed just before that was set.

    async with tracker.tracking(store.uri) as its_tracker:
        await run_tracked(job.change(rounds=5), its_tracker)

    run = store.run("killed")
    assert run.info.status == "FINISHED"
    for key in ("train_loss", "test_loss", "test_accuracy", "test_f1", "examples"):
        assert store.curve(run, key) == curve_in(job.history, key)
    assert run.data.params["train.optimizer.lr"] == "0.1"
    assert run.data.params["rounds"] == "4"
    assert run.data.tags["changed.rounds"] == "5"
    for name in ("model.safetensors", "history.jsonl"):
        assert store.files(run)[name].read_bytes() == (job.out / name).read_bytes()


async def test_an_outage_a_failure_and_a_private_run(store, tmp_path):
    away = tmp_path / "later" / "mlflow.db"
    away.parent.touch()  # No folder can be made there.
    private = Job(tmp_path / "private", seed=987654321, privacy={"noise_multiplier": 1.0})
    failing = PuppetJob(tmp_path / "failing")
    failing.tell(1, "raise")

    with capture_logs() as events:
        async with tracker.tracking(f"sqlite:///{away}") as its_tracker:
            await run_tracked(private, its_tracker)
            with pytest.raises(RunFailed):
                await run_tracked(failing, its_tracker)
            await until(lambda: any("cannot log" in event["event"] for event in events))
            (tmp_path / "link").symlink_to(store.file.parent)
            (tmp_path / "link").replace(away.parent)

    assert store.run("failing").info.status == "FAILED"
    run = store.run("private")
    assert store.curve(run, "epsilon") == curve_in(private.history, "epsilon")
    assert set(run.data.metrics) == {"epsilon"}
    assert "history.jsonl" not in store.files(run)
    assert b"987654321" not in store.file.read_bytes()


async def test_a_server_that_hangs_holds_up_nothing_and_hears_no_telemetry(tmp_path, monkeypatch):
    monkeypatch.setattr(tracker, "_CLOSE_SECONDS", 0.1)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "false")
    job = Job(tmp_path)

    with socket.create_server(("127.0.0.1", 0)) as server, capture_logs() as events:
        server.setblocking(False)
        uri = f"http://127.0.0.1:{server.getsockname()[1]}"
        async with tracker.tracking(uri) as its_tracker:
            await run_tracked(job, its_tracker)
            unanswered, _ = await asyncio.get_running_loop().sock_accept(server)
            await run_tracked(job.change(rounds=4), its_tracker)
            (child,) = (
                each for each in psutil.Process().children() if "mlflow" in "".join(each.cmdline())
            )
            assert child.environ()["MLFLOW_DISABLE_TELEMETRY"] == "true"
        unanswered.close()

    assert len(job.history) == 4
    assert not child.is_running()
    assert events[-1]["event"] == "MLflow's copy of the run is incomplete"


def test_a_resumed_fit_from_python_goes_on_in_the_same_copy(store, thread_host):
    with fedq.connect(device="cpu", mlflow=store.uri) as fed:
        data = fed.RemoteDataset(records(), name="rows").federate(2)
        learner = fed.RemoteLearner(zoo.mlp(), data, model_name="fitted", **QUIET)
        history = learner.fit(2)
        asyncio.run(until(lambda: store.runs("fitted")))
        history += learner.fit(1, lr=0.5, resume=True)
        weights = learner.get_model().state_dict()

    run = store.run("fitted")
    assert store.curve(run, "train_loss") == curve_in(history, "train_loss")
    assert (run.info.status, run.data.tags["changed.train.optimizer.lr"]) == ("FINISHED", "0.5")
    logged = load_file(store.files(run)["model.safetensors"])
    assert all(logged[name].equal(weights[name]) for name in weights)


def test_secrets_in_a_jobs_own_arguments_are_withheld(tmp_path):
    args = {
        "source": "postgres://ada:hun/ter@2@db.example/rows?password=hunter2",
        "stores": [{"aws_secret_access_key": "hunter2", "apiKey": "hunter2"}],
        "HF_TOKEN": "hunter2",
        "pad_token_id": 0,
        "../größe?": "large",
    }

    settings = contents.settings_of(load_job(Job(tmp_path, args=args).file, []))

    assert "hun" not in str(settings).replace(str(tmp_path), "")
    assert settings["model.args.source"] == "postgres://db.example/rows"
    assert settings["model.args.pad_token_id"] == settings["seed"] == "0"
    assert settings["model.args.___größe_"] == "large"


def test_a_sites_scores_are_named_after_it(tmp_path):
    record = {"round": 1, "test_auc": 0.5, "sites": {"north": {"test_auc": None, "test_f1": 0.25}}}

    numbers = contents.numbers_of(record, load_job(Job(tmp_path).file, []))

    assert numbers == {"test_auc": 0.5, "sites/north/test_f1": 0.25}


@pytest.mark.parametrize("uri", ["localhost:5000", "mlruns", "http://"])
async def test_what_is_no_address_is_refused(uri):
    with pytest.raises(InvalidInput, match="must be like http://localhost:5000"):
        async with tracker.tracking(uri):
            pass
