"""The figures of a real service and worker, against the history and counts made by hand."""

import re
from pathlib import Path

import pytest

import fedq
from fedq_protos.service import Answers, AskSites
from fedq_protos.surveys import Survey
from monitoring.probes import scalars
from monitoring.puppets import PRIVATE_PUPPET
from support.cluster import wait_for
from support.jobs import PuppetJob
from support.learning import QUIET, records
from support.privacy import NOISY
from support.zoo import mlp

pytestmark = pytest.mark.xdist_group("watched")

IDLE = {"waiting": 0, "running": 0, "tasks": 0}


def growth_at(server):
    """How much a metric has grown since this call."""
    before = server.scrape()
    return lambda metric, **labels: server.scrape()(metric, **labels) - before(metric, **labels)


def test_an_idle_service_counts_its_workers_and_has_no_backlog(watched):
    start = watched.at_start

    assert start("fedq_site_workers", site="pool") == 1
    assert start("fedq_runs") == start("fedq_rounds_total") == start("fedq_backlog_tasks") == 0
    assert start("fedq_task_retries_total", site="south", cause="crash") == 0
    assert watched.coordinator.backlog("pool") == IDLE
    assert watched.coordinator.get("/backlog/nowhere").status == 404
    assert (
        watched.coordinator.get("/healthz").status == watched.worker.get("/healthz").status == 200
    )
    wait_for(lambda: watched.coordinator.scrape()("fedq_site_workers", site="south") == 0)


def test_a_worker_serves_without_loading_torch(watched):
    assert watched.worker.scrape()("fedq_worker_ready") == 1
    assert "pydantic_core" in watched.libraries_of_worker()
    assert "libtorch" not in watched.libraries_of_worker()


def test_a_question_to_a_site_without_workers_is_a_backlog(watched):
    survey = Survey(id="survey", inbox="survey", run="survey", round=0, stall_timeout=60)

    asking = watched.line.send(AskSites(sites=["south"], question=survey), Answers)

    wait_for(lambda: watched.coordinator.backlog("south") == IDLE | {"waiting": 1, "tasks": 1})
    asking.future.cancel()


def test_the_figures_of_a_run_agree_with_its_history(watched, tmp_path):
    job = PuppetJob(tmp_path, rounds=3)
    for client in range(3):
        job.tell(client, "wait")
    service, worker = growth_at(watched.coordinator), growth_at(watched.worker)
    run = watched.submit(job, 'a "name"\n\\')

    wait_for(
        lambda: watched.coordinator.backlog("pool") == {"waiting": 2, "running": 1, "tasks": 3}
    )
    during = watched.coordinator.scrape()
    job.release()
    history = watched.finish(run).history

    assert during("fedq_backlog_tasks", site="pool", state="running") == 1
    assert during("fedq_runs", state="running") == 1
    assert during("fedq_run_rounds_done", run=run.identifier, name='a "name"\n\\') == 0
    assert during("fedq_run_rounds_planned", run=run.identifier) == 3
    assert run.identifier not in watched.coordinator.scrape().text
    assert watched.coordinator.backlog("pool") == IDLE
    assert service("fedq_runs", state="finished") == 1
    assert service("fedq_rounds_total") == len(history) == 3
    for phase in ("train", "merge", "commit", "evaluate"):
        assert service("fedq_round_phase_seconds_count", phase=phase) == 3
    in_rounds = sum(service("fedq_round_phase_seconds_sum", phase=p) for p in ("train", "merge"))
    assert 0 < in_rounds <= sum(record["seconds"] for record in history)
    for key, (direction, content) in {
        "bytes_up": ("up", "model"),
        "bytes_down": ("down", "model"),
        "bytes_data": ("down", "data"),
    }.items():
        counted = service("fedq_transferred_bytes_total", direction=direction, content=content)
        assert counted == sum(record.get(key, 0) for record in history)
    assert service("fedq_transferred_bytes_total", direction="up") > 0
    assert worker("fedq_worker_phase_seconds_count", phase="compute") == 9
    assert 0 < worker("fedq_worker_phase_seconds_sum", phase="compute") < in_rounds
    assert worker("fedq_worker_tasks_total", site="pool", outcome="done") == 9
    losses = [(record["round"], pytest.approx(record["train_loss"])) for record in history]
    assert scalars(watched.tensorboard / run.identifier, "loss/train") == losses


def test_clients_that_are_left_out_count_by_cause(watched, tmp_path):
    job = PuppetJob(tmp_path, rounds=2, round={"min_clients": 1})
    job.tell(0, "raise", once=True)
    job.tell(2, "nan")
    service, worker = growth_at(watched.coordinator), growth_at(watched.worker)

    history = watched.finish(watched.submit(job)).history

    assert [len(record["left_out"]) for record in history] == [2, 1]
    causes = ("failed", "invalid", "late")
    assert [service("fedq_refused_updates_total", cause=each) for each in causes] == [1, 2, 0]
    assert worker("fedq_worker_tasks_total", outcome="error") == 1


def test_a_secret_sample_shows_in_no_figure(watched, tmp_path):
    job = PuppetJob(tmp_path, privacy=NOISY | {"unit": "client"})
    job.change(model={"factory": PRIVATE_PUPPET}).tell(1, "wait")
    service, worker = growth_at(watched.coordinator), growth_at(watched.worker)
    run = watched.submit(job)

    wait_for(lambda: job.steps(1))
    backlog, page = watched.coordinator.backlog("pool"), watched.page.get("/").text
    job.release()

    assert watched.finish(run).state == "finished"
    assert backlog == {"waiting": 3, "running": 0, "tasks": 3}
    assert "a secret of this private run" in page
    assert not re.search(r'client 1 at|class="chip busy"', page)
    assert service("fedq_rounds_total") == 2
    assert service("fedq_transferred_bytes_total") == service("fedq_round_phase_seconds_sum") == 0
    assert worker("fedq_worker_tasks_total", outcome="done") == 0
    assert worker("fedq_worker_phase_seconds_count", phase="compute") == 0


def test_an_uploads_budget_is_shown_against_its_limit(watched):
    def epsilon(which):
        return watched.coordinator.scrape()(f"fedq_dataset_epsilon_{which}", name="scans")

    worker = growth_at(watched.worker)
    with fedq.connect(watched.url, timeout=120) as fed:
        data = fed.RemoteDataset(records(), name="scans", privacy_limit=8.0)
        wait_for(lambda: (epsilon("spent"), epsilon("limit")) == (0, 8))

        fed.RemoteLearner(mlp(), data, **QUIET).fit(1, eps=1.0)

        wait_for(lambda: epsilon("spent"))
        assert epsilon("spent") == epsilon("committed") == pytest.approx(1.0, abs=0.02)
        # A step's time would tell the size of its batch.
        assert worker("fedq_worker_phase_seconds_count", phase="compute") == 0
        fed.delete_dataset(data)
    assert epsilon("limit") is None


def test_the_manual_lists_every_metric(watched):
    served = watched.coordinator.scrape().text + watched.worker.scrape().text
    manual = (Path(__file__).parents[3] / "docs" / "monitoring.md").read_text()

    assert set(re.findall(r"# TYPE (\w+)", served)) == set(re.findall(r"`(fedq_\w+)`", manual))
