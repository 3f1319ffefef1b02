"""`fedq run` and the Python API refuse the same jobs, before anything is spent or reserved."""

import asyncio
import os
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedq
from fedq._api import launching
from fedq._api.submit import submit_job
from fedq._budget import budget
from fedq._run import local_cluster
from fedq._run.job_file import load_job
from fedq_common.errors import InvalidInput, NotAllowed, OverBudget
from fedq_coordinator.admission import survey
from fedq_coordinator.service import service
from fedq_coordinator.service.rpc import RpcServer
from support import zoo
from support.cluster import wait_for
from support.jobs import Job
from support.privacy import NOISY
from support.sites import CLASSES, Site, SiteJob, write_table
from support.thread_host import SiteWorkers

pytestmark = pytest.mark.usefixtures("thread_host", "with_workers")

LEARNER = {"loss": "cross_entropy", "max_batch_size": 8, "progress": False, "privacy": NOISY}


def site_of(parent, name, limit=None, scored=False):
    site = Site(parent, name)
    site.pets |= (
        {"classes": CLASSES, "privacy_limit": limit, "privacy_delta": 1e-5} if limit else {}
    )
    if not scored:
        del site.pets["test"]
    return site.change()


def is_untouched(site):
    return not list(site.state.glob("privacy/ledgers/*/*"))


def connect(*sites, **options):
    return fedq.connect(sites=[site.file for site in sites], device="cpu", **options)


def learner_at(fed, *sites, **options):
    data = fed.RemoteDataset("pets", sites=[site.name for site in sites])
    return fed.RemoteLearner(zoo.mlp(), data, **(LEARNER | options))


@pytest.fixture
def workers(monkeypatch):
    return SiteWorkers(monkeypatch)


@pytest.fixture(params=["fedq run", "fit"])
def train(request, tmp_path):
    def by_command(*sites):
        job = SiteJob(tmp_path / "job", sites, privacy=NOISY)
        try:
            asyncio.run(job.run())
        finally:
            assert not job.out.exists()

    def by_api(*sites):
        with connect(*sites, state=tmp_path / "service") as fed:
            try:
                learner_at(fed, *sites).fit(2, wait=False)
            finally:
                assert fed.get_runs() == []
                assert not list((tmp_path / "service" / "runs").iterdir())

    return by_api if request.param == "fit" else by_command


def test_exact_scores_of_limited_data(tmp_path, train):
    site = site_of(tmp_path, "north", limit=50.0, scored=True)

    with pytest.raises(NotAllowed, match=r"at site north has a privacy_limit.*metric_eps"):
        train(site)

    assert is_untouched(site)


def test_class_names_that_only_the_records_have(tmp_path, train):
    with pytest.raises(InvalidInput, match=r"list every possible class as datasets\.pets\.classes"):
        train(site_of(tmp_path, "north"))


def test_a_run_that_one_site_cannot_afford(tmp_path, train):
    sites = site_of(tmp_path, "north", limit=50.0), site_of(tmp_path, "south", limit=0.5)

    with pytest.raises(OverBudget, match=r"^the dataset pets at site south cannot afford the run"):
        train(*sites)

    assert all(map(is_untouched, sites))


def test_the_problems_of_all_sites_come_at_once(tmp_path, train):
    sites = site_of(tmp_path, "north", limit=50.0, scored=True), site_of(tmp_path, "south", 0.5)

    with pytest.raises(NotAllowed, match=r"(?s)2 problems.*north has a .*south cannot afford"):
        train(*sites)


async def test_the_problems_of_a_job_come_at_once(tmp_path):
    job = Job(tmp_path, factory="normed", privacy=NOISY, early_stopping={"patience": 1})

    with pytest.raises(InvalidInput) as refused:
        await job.run("train.shuffle=false", "round.clients_per_task=2")

    heading, *lines = str(refused.value).splitlines()
    problems = [line for line in lines if line.startswith("- ")]
    assert heading == "the job has 4 problems:"
    for problem, word in zip(
        problems, ["clients_per", "validation", "shuffle", "model"], strict=True
    ):
        assert word in problem


async def test_more_rounds_than_a_site_can_afford_change_nothing(tmp_path):
    sites = site_of(tmp_path, "north", limit=50.0), site_of(tmp_path, "south", limit=3.0)
    job = await SiteJob(tmp_path / "job", sites, privacy=NOISY, rounds=1).run()
    before = [budget(site.file) for site in sites]

    with pytest.raises(OverBudget, match="south cannot afford"):
        await job.run("rounds=9")

    assert [budget(site.file) for site in sites] == before
    await job.run()  # It is still a finished run of one round.
    assert len(job.history) == 1


async def test_a_resumed_run_waits_for_an_absent_site_only_until_its_deadline(
    tmp_path, monkeypatch
):
    sites = site_of(tmp_path, "north", limit=50.0), site_of(tmp_path, "south", limit=50.0)
    quorum = {"min_clients": 1, "deadline": 8}
    job = await SiteJob(tmp_path / "job", sites, privacy=NOISY, rounds=1, round=quorum).run()
    embedded = local_cluster._embedded
    monkeypatch.setattr(local_cluster, "_embedded", lambda its, places: embedded(its, places[:1]))

    await job.run("rounds=2")

    assert job.history[-1]["clients"] == ["north"]


async def test_resuming_does_not_open_the_examples_to_predict_on(tmp_path):
    site = site_of(tmp_path, "north")
    site.pets |= {"classes": CLASSES, "predict": "new.csv"}
    (site.folder / "new.csv").write_text("half,written")
    privacy = NOISY | {"unit": "client"}
    job = await SiteJob(tmp_path / "job", [site.change()], privacy=privacy, rounds=1).run()

    await job.run("rounds=2")

    assert len(job.history) == 2


@pytest.mark.parametrize("clients", [1, 2])
def test_a_site_without_test_data_pays_for_a_score_on_its_training_data(tmp_path, clients):
    site = site_of(tmp_path, "north", limit=3.0)
    site.pets["clients"] = clients
    with connect(site.change()) as fed:
        learner = learner_at(fed, site)
        with pytest.raises(OverBudget, match="north cannot afford"):
            learner.test(metric_eps=9.0)
        assert is_untouched(site)

        assert learner.test(metric_eps=1.0).value >= 0

    entries = [file.read_text() for file in site.state.glob("privacy/ledgers/*/*")]
    assert entries
    assert all('"train"' in each and '"test"' not in each for each in entries)
    assert "reserved" not in budget(site.file)


def test_a_refused_fit_or_test_keeps_the_model_and_the_budgets(tmp_path):
    sites = [
        site_of(tmp_path, name, limit, scored=True) for name, limit in (("a", 50.0), ("b", 5.0))
    ]
    with connect(*sites) as fed:
        learner = learner_at(fed, *sites)
        learner.fit(1, metric_eps=1.0)
        trained, before = learner.get_model()[0].weight.clone(), [budget(s.file) for s in sites]

        for attempt in (
            lambda: learner.fit(40, metric_eps=1.0),
            lambda: learner.fit(40, metric_eps=1.0, resume=True),
            lambda: learner.test(metric_eps=9.0),
        ):
            with pytest.raises(OverBudget, match="site b cannot afford"):
                attempt()

        assert learner.get_model()[0].weight.equal(trained)
        assert [budget(site.file) for site in sites] == before
        assert learner.test(metric_eps=0.1).value >= 0


def drop_a_row(site, split):
    x, y = getattr(site, split)
    write_table(site.folder / f"{split}.csv", x[1:], y[1:])


@pytest.mark.parametrize(("split", "rows"), [("train", 24), ("test", 12)])
def test_rows_that_changed_after_the_learner_was_made(tmp_path, split, rows):
    sites = [site_of(tmp_path, name, limit=50.0, scored=True) for name in ("north", "south")]
    with connect(*sites) as fed:
        learner = learner_at(fed, *sites)
        drop_a_row(sites[1], split)

        with pytest.raises(InvalidInput, match=f"south has {rows - 1} {split} .* had {rows} "):
            learner.fit(1, metric_eps=1.0)

    assert all(map(is_untouched, sites))


def test_a_fit_that_can_do_without_a_changed_site_goes_on(tmp_path):
    sites = [site_of(tmp_path, name, limit=50.0) for name in ("north", "south")]
    with connect(*sites) as fed:
        learner = learner_at(fed, *sites, round={"min_clients": 1})
        drop_a_row(sites[1], "train")

        assert learner.fit(1)[-1]["clients"] == ["north"]


@pytest.mark.parametrize("listed", [[*CLASSES, "fox"], CLASSES[::-1]], ids=["more", "the same"])
def test_classes_that_a_learner_found_must_be_those_that_the_site_lists(tmp_path, workers, listed):
    site = site_of(tmp_path, "north")
    with connect(site) as fed:
        learner = learner_at(fed, site)
        site.pets["classes"] = listed
        workers.restart(site.change())

        with pytest.raises(InvalidInput, match="new learner") if "fox" in listed else nullcontext():
            learner.fit(1)

    assert is_untouched(site) == ("fox" in listed)


def test_sites_may_list_different_classes(tmp_path):
    sites = Site(tmp_path, "north", lacks=2), Site(tmp_path, "south", lacks=0)
    sites[0].pets["classes"], sites[1].pets["classes"] = CLASSES[:2], CLASSES[1:]
    with connect(*(site.change() for site in sites)) as fed:
        assert learner_at(fed, *sites).fit(1)


def test_a_stored_graph_has_an_accuracy_only_if_its_loss_has():
    x = torch.randn(32, 4)
    with fedq.connect(device="cpu") as fed:
        data = fed.RemoteDataset(TensorDataset(x, x.sum(1)))
        fed.send_dataset(TensorDataset(-x, -x.sum(1)), "test", train_dataset=data.identifier)
        settings = LEARNER | {"loss": "l2", "form": "graph"}
        stored = fed.RemoteLearner(nn.Linear(4, 1), data, **settings).model_ref

        (record,) = fed.RemoteLearner(stored, data, **settings).fit(1, metric_eps=2.0)

    assert [key for key in record if "test" in key] == ["test_loss", "test_loss_uncertainty"]


def test_a_new_fit_waits_for_an_absent_site_only_until_its_deadline(tmp_path, workers):
    sites = site_of(tmp_path, "north", limit=50.0), site_of(tmp_path, "south", limit=50.0)
    with connect(*sites) as fed:
        learner = learner_at(fed, *sites, round={"min_clients": 1, "deadline": 8})
        workers.stop(sites[1])

        assert learner.fit(1)[-1]["clients"] == ["north"]


def test_a_fit_that_is_interrupted_while_a_site_is_away_never_starts(
    tmp_path, workers, monkeypatch
):
    site, asked, unanswered = site_of(tmp_path, "north", limit=50.0), [], []

    async def ask_sites(*arguments, real=survey.ask_sites):
        asked.append(await real(*arguments))
        return asked[-1]

    async def outcome(server, user, call, real=RpcServer._outcome):
        unanswered.append(call.id)
        try:
            return await real(server, user, call)
        finally:
            unanswered.remove(call.id)

    def interrupt(reason):
        if reason:
            raise KeyboardInterrupt

    with connect(site) as fed:
        learner = learner_at(fed, site)
        workers.stop(site)
        monkeypatch.setattr(survey, "ask_sites", ask_sites)
        monkeypatch.setattr(RpcServer, "_outcome", outcome)
        with monkeypatch.context() as impatient:
            impatient.setattr(launching, "notice", lambda _: nullcontext(interrupt))
            with pytest.raises(KeyboardInterrupt):
                learner.fit(1)
        # Until the fit's last try is answered, the service cannot know that its caller has left.
        assert fed.get_runs() == []
        wait_for(lambda: not unanswered)
        workers.restart(site)
        wait_for(lambda: asked)

        learner.fit(1)

        assert len(fed.get_runs()) == 1


def test_an_upload_outlasts_a_long_wait_for_the_sites(tmp_path, monkeypatch):
    site, made = site_of(tmp_path, "north", limit=50.0), []

    def transfers(*arguments, real=service.Transfers):
        made.append(real(*arguments))
        return made[-1]

    async def ask_sites(*arguments, real=survey.ask_sites):
        for folder in (tmp_path / "service" / "transfers").iterdir():
            os.utime(folder, (0, 0))
        made[0].remove_abandoned()
        return await real(*arguments)

    monkeypatch.setattr(service, "Transfers", transfers)
    monkeypatch.setattr(survey, "ask_sites", ask_sites)
    job = SiteJob(tmp_path / "job", [site], privacy=NOISY, rounds=1)
    with connect(site, state=tmp_path / "service") as fed:
        started = submit_job(fed._service, load_job(job.file, []), job.file, None, progress=False)

        assert started.state == "running"
