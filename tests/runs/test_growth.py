"""Work that must follow the clients of a round, and not the size of the federation."""

import asyncio
import json
import time

import pytest
import structlog

from fedq_common.concurrency import race
from fedq_common.logs import configure_logs
from fedq_common.transport import memory
from fedq_coordinator.admission import survey
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.dispatch.leases import TaskLeases, Timeouts
from fedq_coordinator.state.blobs import BlobFolder
from fedq_coordinator.state.plan import Plan
from fedq_coordinator.state.store import StoredRun, open_store
from fedq_protos.forms import PolicyReport
from fedq_protos.reports import Result
from fedq_protos.surveys import Survey, SurveyOutcome
from fedq_protos.wire import decode, encode
from support.jobs import Job

KEPT_MOMENTUM = {"optimizer": {"lr": 0.1, "momentum": 0.9}, "keep_optimizer_state": True}


@pytest.fixture
def spy(monkeypatch):
    def calls_to(owner, name):
        calls, method = [], getattr(owner, name)

        def noted(*args, **kwargs):
            calls.append(args)
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, noted)
        return calls

    return calls_to


async def test_more_rounds_take_no_more_walks_over_the_population(tmp_path, spy):
    calls, walks = (spy(Plan, "blobs"), spy(BlobFolder, "keep_only")), []
    for rounds in (1, 4):
        await Job(tmp_path / str(rounds), rounds=rounds).run()
        walks.append([len(each) for each in calls])

    assert walks[1] == [2 * count for count in walks[0]]


async def test_each_commit_finds_just_the_blobs_of_the_one_before_and_its_own(
    tmp_path, monkeypatch
):
    job = Job(tmp_path, [8] * 4, rounds=5, train=KEPT_MOMENTUM, round={"fraction": 0.5})
    commit, surprises = StoredRun.commit, []

    def checked(run, new, environments):
        states = [each.state for each in (*run.clients.values(), *new.clients.values())]
        named = {*run.plan.blobs(), run.head.weights, new.head.weights, *filter(None, states)}
        found = {path.name for path in run.blobs.folder.iterdir()}
        surprises.append(found ^ {blob.sha256 for blob in named})
        commit(run, new, environments)

    monkeypatch.setattr(StoredRun, "commit", checked)
    await job.run()

    assert surprises == [set()] * 5


async def test_a_copy_of_a_plan_finds_the_batch_sizes_of_its_own_clients(tmp_path):
    job = await Job(tmp_path, rounds=1, train={"batch_size": [4, 5, 6]}).run()
    with open_store(job.out / "state") as store:
        plan = store.find_run().plan
    stored = plan.model_dump_json()

    assert plan.batch_size("0") == 4
    reordered = plan.model_copy(update={"clients": dict(reversed(plan.clients.items()))})
    assert reordered.batch_size("0") == 6
    assert plan.model_dump_json() == stored


async def test_a_task_costs_the_same_however_many_sites_there_are(tmp_path, spy):
    sites, transport = [f"site-{number}" for number in range(200)], memory.MemoryTransport()
    feeds, queue_stats_calls = (
        spy(TaskLeases, "to_send"),
        spy(memory._CoordinatorLink, "queue_stats"),
    )
    waits = spy(memory.MemoryTransport, "next_change")
    answer = SurveyOutcome(
        terms=PolicyReport(models=[], allow=[], operators=[]), datasets=[], profile=None
    )
    turn = asyncio.Lock()

    async def serve(site):
        link = await transport.worker_link(site)
        while True:
            delivery = await link.next_task()
            task = decode(delivery.body, Survey)
            async with turn:  # So that each answer is an event of its own.
                await asyncio.sleep(0.005)
                await link.send(
                    task.inbox, encode(Result(task=task.id, worker="w", outcome=answer))
                )
            await delivery.ack()

    dispatcher = Dispatcher(transport, "inbox", sites, tmp_path, Timeouts(claim=600))
    question = Survey(id="survey", inbox="inbox", run="run", round=0, stall_timeout=1)
    started = time.monotonic()
    answers = await race(
        survey.ask_sites(dispatcher, dict.fromkeys(sites, question)), *map(serve, sites)
    )

    assert answers == dict.fromkeys(sites, answer)
    assert len(feeds) <= 2 * len(sites)
    assert len(waits) <= 10 * len(sites)  # Waking every worker for each event would make it 200.
    assert len(queue_stats_calls) <= len(sites) + 25 * (time.monotonic() - started)


def test_a_log_line_names_only_the_first_clients_of_a_group(capsys):
    before = structlog.get_config()
    configure_logs("info")
    try:
        for size in (8, 1000):
            structlog.get_logger().info("task started", client=",".join(map(str, range(size))))
    finally:
        structlog.configure(**before)

    named = [json.loads(line)["client"] for line in capsys.readouterr().err.splitlines()]
    assert named == ["0,1,2,3,4,5,6,7", "0,1,2,3,4,5,6,7 and 992 more"]
