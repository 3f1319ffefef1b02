"""A site enforces its privacy_limit, whatever the coordinator sends."""

import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from fedq._budget import budget
from fedq._planning.rehearsal.rehearsal import Findings, Rehearsal
from fedq._run.local_cluster import ClusterSettings
from fedq._run.predict import predict_at_sites
from fedq._worker import load_site
from fedq_common.errors import InvalidInput, OverBudget, RunFailed
from fedq_common.files import blob_of
from fedq_common.privacy.accounting import epsilon
from fedq_coordinator.rounds import tasks
from fedq_coordinator.state.assignments import assign
from fedq_coordinator.state.store import open_store
from fedq_protos.forms import CodeForm
from fedq_protos.privacy import Charge
from fedq_protos.tasks import Evaluate, Predict
from fedq_worker.trainer.executor import Executor
from fedq_worker.trainer.privacy import releases
from fedq_worker.trainer_protocol import Setup, StoreAddress
from support.jobs import Job
from support.privacy import NOISY
from support.s3 import KEYS, s3_server
from support.sites import CLASSES, FEATURES, Site, SiteJob, write_table

# Each round is three steps at a rate of 8 in 24.
PRIVACY = NOISY | {"noise_multiplier": 8.0}


def cost(rounds):
    return epsilon([Charge(noise=8, rate=1 / 3, steps=3 * rounds)], 1e-5)


def limited(parent, affords=3, name="north", scored=False, **keys):
    site = Site(parent, name)
    site.pets |= {"classes": CLASSES, "privacy_limit": cost(affords), "privacy_delta": 1e-5} | keys
    if not scored:
        del site.pets["test"]
    site.keys["policy"]["allow"] += ["support.privacy:Telltale", "support.zoo:normed"]
    return site.change()


def private_job(folder, site, rounds=1, **tables):
    return SiteJob(folder, [site], **({"rounds": rounds, "privacy": PRIVACY} | tables))


def has_spent(site, rounds):
    return budget(site.file).startswith(f"pets: epsilon {cost(rounds):.3g} spent")


def altered(model, **changes):
    """A copy with `a__b=value` in place of `model.a.b`. Of a list it alters the first."""
    for path, value in changes.items():
        name, _, rest = path.partition("__")
        if rest and isinstance(inner := getattr(model, name), list):
            value = [altered(inner[0], **{rest: value})]
        elif rest:
            value = altered(inner, **{rest: value})
        model = model.model_copy(update={name: value})
    return model


class Trainers:
    """A site's trainers, handed tasks as a coordinator of any intent might write them."""

    def __init__(self, site, job):
        self._site, self._job, self._started = site, job, 0
        with ExitStack() as resources:
            self.run = resources.enter_context(open_store(job.out / "state")).find_run()
        client, *_ = assign(self.run, list(self.run.clients))
        self.task = tasks.training_task(self.run, "inbox", [client], 2)

    def inference(self, kind):
        shard = self.run.plan.clients[self._site.name]
        return tasks.inference_task(self.run, "inbox", kind, shard, None, "any")

    def perform(self, task):
        """On a new trainer. Returns the outcome, having checked its upload."""
        self._started += 1
        site, scratch = load_site(self._site.file), self._job.folder / f"trainer-{self._started}"
        setup = Setup(
            device="cpu",
            store=StoreAddress.of(site),
            datasets=site.datasets,
            cache_bytes=2**20,
            scratch=str(scratch),
            log_level="warning",
        )
        shutil.copytree(self.run.blobs.folder, setup.blobs)
        executor = Executor(setup, torch.device("cpu"), lambda: None)
        with ThreadPoolExecutor() as thread:  # A trainer has no event loop.
            outcome = thread.submit(executor.perform, task).result()
        assert blob_of(setup.outbox / "update") == outcome.update.blob
        return outcome


async def after_one_round(folder, site, **tables):
    job = private_job(folder / "job", site, train={"keep_optimizer_state": False}, **tables)
    return Trainers(site, await job.run())


async def test_runs_compose_until_the_limit_refuses_one_before_its_first_step(tmp_path):
    site = limited(tmp_path)
    assert budget(site.file).startswith(f"pets: epsilon 0 spent, {cost(3):.3g} left")
    first = await private_job(tmp_path / "a", site, 2).run()

    with pytest.raises(OverBudget, match=f"over the privacy_limit.*{cost(3) - cost(2):.3g} left"):
        await private_job(tmp_path / "b", site, 2).run()

    assert has_spent(site, 2)
    await first.run("rounds=3")
    with pytest.raises(OverBudget, match=" 0 left"):
        await first.run("rounds=4")
    assert has_spent(site, 3)


@pytest.mark.parametrize("store", ["folder", "s3"])
async def test_a_retry_replays_the_stored_bytes_and_any_other_task_is_charged(tmp_path, store):
    site = limited(tmp_path)
    with ExitStack() as resources:
        if store == "s3":
            options = KEYS | {"endpoint": resources.enter_context(s3_server()).meta.endpoint_url}
            site.change(state="s3://north-fedq/state", state_options=options)
        trainers = await after_one_round(tmp_path, site)

        first = trainers.perform(trainers.task)
        again = trainers.perform(altered(trainers.task, id="other", inbox="other"))
        assert first == again
        assert has_spent(site, 2)
        assert (first.seconds, first.clients[0].loss_sum, first.clients[0].examples) == (0, 0, 24)

        assert trainers.perform(altered(trainers.task, work__lr=0.1000001)) != first
        with pytest.raises(InvalidInput, match="over the privacy_limit"):
            trainers.perform(altered(trainers.task, seed=1))
        assert trainers.perform(trainers.task) == first


async def test_a_crash_or_a_rival_neither_charges_nor_releases_twice(tmp_path, monkeypatch):
    site = limited(tmp_path)
    trainers, keep, rivals = await after_one_round(tmp_path, site), releases.StoredRelease.keep, []

    monkeypatch.setattr(releases.StoredRelease, "keep", lambda *_: 1 / 0)
    with pytest.raises(InvalidInput):
        trainers.perform(trainers.task)
    assert has_spent(site, 2)

    def keep_after_a_rival(release, outcome):
        monkeypatch.setattr(releases.StoredRelease, "keep", keep)
        rivals.append(trainers.perform(trainers.task))
        assert rivals[0] != outcome
        return keep(release, outcome)

    monkeypatch.setattr(releases.StoredRelease, "keep", keep_after_a_rival)
    assert [trainers.perform(trainers.task)] == rivals
    assert has_spent(site, 2)

    shutil.rmtree(site.state / "runs")
    with pytest.raises(InvalidInput, match="will not be computed again"):
        trainers.perform(trainers.task)


async def test_a_site_refuses_what_a_coordinator_should_not_have_asked(tmp_path):
    site = limited(tmp_path)
    trainers = await after_one_round(tmp_path, site)
    task, source = altered(trainers.task, planned=[]), "work__clients__shard__source"
    pickled = CodeForm(format="pickle", module=task.weights)
    unusable = [
        ("training must be private.*left of", altered(task, work__privacy=None)),
        ("exact scores are refused.*left of", trainers.inference(Evaluate)),
        ("predictions are made only for", trainers.inference(Predict)),
        ("shipped as code", altered(task, blueprint__form=pickled)),
        ("over the privacy_limit", altered(task, work__privacy__noise=0.1)),
        ("over the privacy_limit", altered(task, work__privacy__loss_noise=0.1)),
        ("over the privacy_limit", altered(task, work__clients__steps=7)),
        ("over the privacy_limit", altered(task, work__clients__batch_size=24)),
        ("only in the worker's log", altered(task, work__clients__shard__rows=10**6)),
        ("one client at a time", altered(task, work__clients=task.work.clients * 2)),
        ("own file may set `label`", altered(task, **{f"{source}__reading__label": "a"})),
        ("each of the listed classes", altered(task, blueprint__casting__output_shape=[2])),
        ("each of the listed classes", altered(task, blueprint__loss="bce")),
        ("classes must include", altered(task, **{f"{source}__layout__classes": ["cat", "dog"]})),
    ]

    for message, bad in unusable:
        with pytest.raises(InvalidInput, match=message):
            trainers.perform(bad)

    assert has_spent(site, 1)


@pytest.mark.parametrize("form", ["recipe", "graph"])
async def test_a_site_looks_for_batch_norm_itself(tmp_path, monkeypatch, form):
    for check in ("model_objection", "form_objection"):
        monkeypatch.setattr(f"fedq_coordinator.admission.rules.{check}", lambda _: None)
    monkeypatch.setattr(Rehearsal, "run", lambda *_: Findings())
    site = limited(tmp_path)

    with pytest.raises(RunFailed, match="mixes the records of a batch"):
        await private_job(tmp_path / "job", site, factory="normed", model={"form": form}).run()

    assert has_spent(site, 0)


@pytest.mark.parametrize(
    ("privacy", "message"),
    [
        (None, "training must be private"),
        (PRIVACY | {"unit": "client"}, 'unit = "record"'),
        (PRIVACY, "privacy.metric_epsilon"),
    ],
)
async def test_a_job_that_a_limit_rules_out_is_refused_before_it_starts(tmp_path, privacy, message):
    job = SiteJob(tmp_path / "job", [limited(tmp_path, scored=True)])

    with pytest.raises(
        InvalidInput, match=f"at site north has a privacy_limit.*{message}.*{cost(3):.3g} left"
    ):
        await job.change(**({"privacy": privacy} if privacy else {})).run()


async def test_scores_and_several_clients_cost_at_the_site_what_the_history_says(tmp_path):
    site = limited(tmp_path, affords=100, scored=True, clients=2)
    privacy = PRIVACY | {"metric_epsilon": 0.5, "accountant": "prv"}

    job = await private_job(tmp_path / "job", site, 2, privacy=privacy).run()

    last = job.history[-1]
    assert last["sites"]["north"]["test_accuracy_uncertainty"] == last["test_accuracy_uncertainty"]
    assert budget(site.file).startswith(f"pets: epsilon {last['epsilon']:.3g} spent, ")
    assert "reserved" not in budget(site.file)


async def test_a_file_that_is_listed_twice_is_charged_twice(tmp_path):
    site = limited(tmp_path, train=["train.csv", "copy.csv"])
    shutil.copy(site.folder / "train.csv", site.folder / "copy.csv")

    await private_job(tmp_path / "job", site).run()

    assert has_spent(site, 2)


async def test_clients_do_not_share_a_charge_once_their_records_may_have_moved(tmp_path):
    site = limited(tmp_path, affords=20, clients=2)
    job = private_job(tmp_path / "job", site, train={"keep_optimizer_state": False})
    trainers = Trainers(site, await job.change(train={"batch_size": 4}).run())
    first, second = (
        altered(tasks.training_task(trainers.run, "inbox", [client], 2), planned=[])
        for client in assign(trainers.run, list(trainers.run.clients))
    )
    trainers.perform(first)
    assert has_spent(site, 2)

    write_table(site.folder / "train.csv", *(column[::-1] for column in site.train))
    trainers.perform(second)

    assert has_spent(site, 3)


async def test_an_abandoned_run_holds_its_reservation_until_it_is_refunded(tmp_path):
    site = limited(tmp_path)
    trainers = await after_one_round(tmp_path, site)
    trainers.perform(altered(trainers.task, planned__steps=9))
    assert budget(site.file).endswith(f"reserved by run {trainers.run.id}")
    with pytest.raises(InvalidInput, match="--refund: unknown reservation"):
        budget(site.file, refund="another")

    assert f"spent, {cost(3) - cost(2):.3g} left" in budget(site.file, refund=trainers.run.id)


@pytest.mark.parametrize("has_limit", [False, True])
async def test_an_error_about_a_record_stays_at_the_site(tmp_path, has_limit):
    site = limited(tmp_path, affords=20)
    if not has_limit:
        del site.pets["privacy_limit"]
    site.train[0][5, 0] = 777
    write_table(site.change().folder / "train.csv", *site.train)
    model = {"factory": "support.privacy:Telltale", "form": "recipe"}
    job = private_job(tmp_path / "job", site, model=model, train={"batch_size": 24})

    if has_limit:  # Even the failure would tell that the record is there.
        assert len((await job.run()).history) == 1
    else:
        with pytest.raises(RunFailed, match="only in the worker's log") as failure:
            await job.run()
        assert not re.search("777|Traceback|ValueError", str(failure.value))


async def test_under_a_limit_predictions_are_made_for_new_examples_and_stay(tmp_path):
    site = limited(tmp_path, predict="new.csv")
    write_table(site.folder / "new.csv", *site.test, order=FEATURES)
    job = await private_job(tmp_path / "job", site).run()
    cluster = ClusterSettings(None, None, "cpu", "warning", (site.file,))

    await predict_at_sites(job.out, None, None, [], cluster)

    (table,) = site.state.glob("predictions/*/*/*.csv")
    assert len(table.read_text().splitlines()) == 1 + len(site.test[0])


async def test_under_a_limit_the_training_file_cannot_pass_for_new_examples(tmp_path):
    site = limited(tmp_path, predict="train.csv")
    job = await private_job(tmp_path / "job", site).run()
    cluster = ClusterSettings(None, None, "cpu", "warning", (site.file,))

    with pytest.raises(InvalidInput, match="must not be its train, test or validation file"):
        await predict_at_sites(job.out, None, None, [], cluster)


@pytest.mark.slow
async def test_two_sites_over_a_real_broker_with_trainers_in_processes(tmp_path, url):
    sites = [limited(tmp_path, name=name) for name in ("north", "south")]
    job = SiteJob(tmp_path / "job", sites, privacy=PRIVACY, model={"form": "graph"})

    await Job.run(job, broker=url, sites=[site.file for site in sites])

    assert all(has_spent(site, 2) for site in sites)


async def test_class_names_found_in_the_data_stay_at_the_site(tmp_path):
    with pytest.raises(InvalidInput, match=r"list every possible class as datasets\.pets\.classes"):
        await private_job(tmp_path / "job", Site(tmp_path, "north")).run()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "must share one budget"),
        ({"train": "../north/train.csv", "privacy_limit": None}, "must share one budget"),
        ({"privacy_ledger": "pets", "privacy_limit": 99.0}, "need the same privacy_limit"),
        ({"clients": 2, "partition": "dirichlet"}, "it must be iid"),
    ],
)
def test_a_site_file_cannot_give_the_same_records_two_budgets(tmp_path, changes, message):
    site = limited(tmp_path)
    twin = {key: value for key, value in (site.pets | changes).items() if value}

    with pytest.raises(InvalidInput, match=message):
        load_site(site.change(datasets={"pets": site.pets, "twin": twin}).file)


async def test_a_copy_under_a_new_name_must_share_the_ledger(tmp_path):
    site = limited(tmp_path)
    await private_job(tmp_path / "a", site, 2).run()
    shutil.copy(site.folder / "train.csv", site.folder / "copy.csv")
    twin = site.pets | {"train": "copy.csv"}
    job = private_job(tmp_path / "b", site.change(datasets={"twin": twin}), 2)

    with pytest.raises(InvalidInput, match="twin has the same data as pets"):
        await job.change(data={"dataset": "twin"}).run()

    site.change(datasets={"twin": twin | {"privacy_ledger": "pets"}})
    with pytest.raises(OverBudget, match="over the privacy_limit"):
        await job.run()


@pytest.mark.processes
def test_the_worker_process_still_imports_no_torch():
    check = "import sys, fedq._worker; sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
