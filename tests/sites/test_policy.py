"""What a worker lets run, and how it says no."""

import asyncio
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from structlog.testing import capture_logs
from torch import nn

from fedq import serde
from fedq_common.concurrency import race
from fedq_common.errors import FedqError, InvalidInput, RunFailed
from fedq_common.transport.memory import MemoryTransport
from fedq_coordinator.dispatch.leases import TaskLeases, Timeouts
from fedq_coordinator.dispatch.pending import PendingTasks
from fedq_coordinator.dispatch.spool import Spool
from fedq_coordinator.engine import Engine
from fedq_protos.forms import Policy
from fedq_protos.reports import Failed, Result
from fedq_protos.site import Site as SiteSettings
from fedq_protos.tasks import Request
from fedq_worker.supervisor import Supervisor
from fedq_worker.transfers import Download
from fedq_worker.worker import Worker, WorkerSettings
from support import zoo
from support.jobs import Job
from support.sites import Site, SiteJob

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


class Unusual(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        return super().forward(torch.special.bessel_j0(x))


def from_file(folder, module, form):
    job = Job(folder, rounds=1)
    (folder / "net.pt").write_bytes(serde.from_torch_module(module))
    job.tables["model"] = {"file": "net.pt", "form": form}
    return job.change()


JOBS = {
    "a pickle": (lambda at: from_file(at, zoo.mlp(), "code"), r"policy\.models.*code"),
    "TorchScript": (
        lambda at: from_file(at, torch.jit.script(zoo.mlp()), "code"),
        r"policy\.models.*code",
    ),
    "an unlisted factory": (
        lambda at: Job(at, rounds=1, model={"form": "recipe"}),
        r"policy\.allow.*support\.zoo:mlp",
    ),
    "an unlisted operator": (
        lambda at: from_file(at, Unusual(), "graph"),
        r"policy\.operators.*bessel_j0",
    ),
    "an unlisted loss": (
        lambda at: from_file(at, zoo.mlp(), "graph").change(
            train={"loss": "support.zoo:smoothed_loss"}
        ),
        r"policy\.allow.*support\.zoo:smoothed_loss",
    ),
}


async def send_unasked(job, site):
    """As a coordinator would that took no notice of the site's terms."""
    transport = MemoryTransport()
    worker = Worker(transport, WorkerSettings("cpu", site, in_process=True))
    with ExitStack() as resources:
        run = await job.stored_run(resources)
        await race(Engine(run, transport, job.out, Timeouts(refusal=0)).execute(), worker.serve())
    return run


@pytest.mark.parametrize("what", JOBS)
async def test_a_default_worker_refuses_before_loading_anything(tmp_path, monkeypatch, what):
    make, rule = JOBS[what]
    job, touched = make(tmp_path), []
    with monkeypatch.context() as watching:
        watching.setattr(Download, "complete", lambda *_: touched.append("fetched"))
        watching.setattr(Supervisor, "perform", lambda *_: touched.append("loaded"))

        with pytest.raises(RunFailed, match=f"site pool refuses the job: .*{rule}"):
            await send_unasked(job, SiteSettings())

    assert not touched
    generous = Policy(
        models=["recipe", "graph", "code"],
        allow=["support.zoo:mlp", "support.zoo:smoothed_loss"],
        operators=["aten.special_bessel_j0"],
    )
    await send_unasked(job, SiteSettings(policy=generous))
    assert len(job.history) == 1


@pytest.mark.parametrize(
    ("policy", "form"),
    [
        ({"allow": ["support.zoo:noisy"]}, "recipe"),
        ({}, "graph"),
        ({"models": ["code"]}, "code"),
    ],
)
async def test_the_first_form_that_the_site_allows_is_chosen(tmp_path, policy, form):
    site = Site(tmp_path, "north")
    expected = await SiteJob(tmp_path / "a", [site], "noisy").run()

    job = await SiteJob(tmp_path / "b", [site.change(policy=policy)], "noisy").run()

    with ExitStack() as resources:
        stored = await job.stored_run(resources)
    assert stored.plan.blueprint.form.kind == form
    assert job.bits == expected.bits


@pytest.mark.parametrize(
    ("site_keys", "tables", "message"),
    [
        ({"policy": {"models": ["recipe"]}}, {}, r"(?s)north.*policy\.allow.*policy\.models"),
        (
            {},
            {"train": {"loss": "support.zoo:smoothed_loss"}},
            r"site north refuses the job: policy\.allow",
        ),
        (
            {},
            {"data": {"dataset": "pet"}},
            "site north: unknown dataset 'pet'; did you mean 'pets'",
        ),
        ({}, {"data": {"dataset": "../north/train.csv"}}, "site north: unknown dataset"),
        ({}, {"data": {"train": "train.csv"}}, "one of `train`, `factory`, or `sites`"),
        ({}, {"data": {"test": "test.npz"}}, "each site decides its own `test`"),
        ({}, {"data": {"label": "a"}}, "sets data.label to 'a', but the site to 'animal'"),
        ({}, {"data": {"clients": 2}}, "data.clients is 2, but the sites have 1"),
        ({}, {"round": {"min_clients": 2}}, "min_clients is 2, but a round samples only 1"),
        ({}, {"model": {"args": {"classes": 2}}}, "2 outputs, but the data has 3 classes"),
        ({}, {"model": {"args": {"inputs": 5}}}, r"does not fit site north, .* shape \(6,\)"),
        ({"name": "south"}, {}, "the job has no private site named 'south'"),
        ({"datasets": {"pets": {"train": "gone.csv"}}}, {}, r"datasets\.pets: .*gone.csv does not"),
        ({"datasets": {"pets": {"train": ""}}}, {}, r"pets\.train: .* at least 1 character"),
        ({"datasets": {"pets": {"test": "test.csv", "clients": 2}}}, {}, "divides `train`"),
        ({"state": "memory:///"}, {}, "cannot be in memory"),
        ({"datasets": {"pets": {"train": "~no-such-user/a.csv"}}}, {}, "does not exist"),
        ({"datasets": {"pets": {"train": "a" * 300}}}, {}, "does not exist"),
        ({"polcy": {}}, {}, "did you mean 'policy'"),
    ],
)
async def test_a_job_that_cannot_run_at_a_site_is_told_why(tmp_path, site_keys, tables, message):
    job = SiteJob(tmp_path / "job", [Site(tmp_path, "north").change(**site_keys)], **tables)

    with pytest.raises(InvalidInput, match=message):
        await job.run()

    assert not job.out.exists()


async def test_a_job_cannot_learn_a_columns_values_by_calling_it_the_label(tmp_path):
    site = Site(tmp_path, "north")
    del site.pets["label"]
    job = SiteJob(tmp_path / "job", [site.change()], data={"label": "animal"})

    with pytest.raises(InvalidInput, match="stay at the site") as refused:
        await job.run()

    assert "owl" not in str(refused.value)
    await job.change(data={"classes": ["owl", "dog", "cat"]}).run()


@pytest.mark.parametrize("key", ["label", "sample_weight"])
async def test_a_job_cannot_reach_a_column_that_the_site_left_out(tmp_path, key):
    site = Site(tmp_path, "north")
    site.pets["features"] = ["a", "b"]
    site.pets.pop(key, None)
    job = SiteJob(tmp_path / "job", [site.change()], data={key: "f"})

    with pytest.raises(InvalidInput, match=rf"data\.{key} names a column beyond datasets\.pets"):
        await job.run()


CHARTS = """
import torch

class Charts(torch.utils.data.Dataset):
    def __init__(self, bad):
        self.bad = bad
        self[-1]

    def __len__(self):
        return 4

    def __getitem__(self, row):
        return torch.full([6], float("a-patients-name" if row == self.bad else row)), 0
"""


@pytest.mark.parametrize("bad", [-1, 0, 3], ids=["opening", "survey", "training"])
async def test_the_errors_of_a_sites_own_code_stay_in_its_log(tmp_path, bad):
    pets = {"factory": f"charts{bad + 1}:Charts", "args": {"bad": bad}}
    site = Site(tmp_path, "north", datasets={"pets": pets})
    (site.folder / f"charts{bad + 1}.py").write_text(CHARTS)

    with capture_logs() as logs, pytest.raises(FedqError, match="log says why") as failed:
        await SiteJob(tmp_path / "job", [site]).run()

    assert "a-patients-name" not in str(failed.value)
    assert "a-patients-name" in str(logs)


async def test_a_bad_cell_is_reported_without_its_content(tmp_path):
    site = Site(tmp_path, "north")
    with Path(site.folder, "train.csv").open("a", newline="") as table:
        table.write("1,2,a-patients-name,4,5,6,cat\r\n")

    with pytest.raises(InvalidInput, match=r"site north: .*train\.csv.*'c'") as refused:
        await SiteJob(tmp_path / "job", [site]).run()

    assert "a-patients-name" not in f"{refused.value} {getattr(refused.value, '__notes__', '')}"


async def test_no_site_can_answer_for_another(tmp_path):
    leases_at = {site: TaskLeases(Timeouts()) for site in ("north", "south")}
    pending = PendingTasks(leases_at, Spool(tmp_path), lambda kind, size: None)
    task = Request(id="t", inbox="i", site="north", run="r", round=1, stall_timeout=1)
    awaited = asyncio.create_task(pending.result_of(task))
    await pending.changed.wait()

    for site in ("south", "elsewhere", "north"):
        await pending.take(Result(task="t", worker="w", outcome=Failed(reason=site)), site)

    assert (await awaited).outcome.reason == "north"
