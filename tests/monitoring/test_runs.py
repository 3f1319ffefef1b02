"""Watching a coordinator and its workers in this process, where faults come on cue."""

import re
import shutil
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from fedq._cli.monitoring import monitor_settings
from fedq._run.command import run_job
from fedq._run.job_file import load_job
from fedq._run.local_cluster import ClusterSettings
from fedq._run.watching import watched
from fedq_common.concurrency import race
from fedq_common.errors import RunFailed
from fedq_common.transport.memory import MemoryTransport
from fedq_common.transport.rabbit import RabbitTransport
from fedq_coordinator.monitoring.serving import monitored
from fedq_coordinator.monitoring.status_source import StatusSource
from fedq_coordinator.service.service import ServiceSettings, serve
from fedq_protos.names import POOL
from fedq_protos.reports import Claim, Environment, Failed, Result
from fedq_protos.service import RunInfo
from fedq_protos.tasks import Task
from fedq_protos.wire import decode
from monitoring.probes import READY, aside, scalars, server_in
from support.jobs import Job
from support.privacy import NOISY
from support.processes import TESTS, until
from support.stand_in import Turn


@asynccontextmanager
async def watching(job, tensorboard=None):
    """`fedq run` with every way of watching on. Its servers outlast `run`."""
    settings = load_job(job.file, [])
    with capture_logs() as events:
        async with watched(settings, monitor_settings("0", "0", tensorboard)) as watch:

            async def run(broker=None):
                cluster = ClusterSettings(broker, None, "auto" if broker else "cpu", "warning")
                await run_job(settings, job.file, job.out, cluster, watch)

            metrics, page = server_in(events), server_in(events, "the status page")
            yield SimpleNamespace(run=run, metrics=metrics, page=page, monitor=watch.monitor)


async def test_watching_changes_no_bit_and_a_resume_repeats_no_round(tmp_path):
    tables = {"factory": "noisy", "data": {"test": "test.npz"}, "round": {"clients_per_task": 1}}
    unwatched = await Job(tmp_path / "unwatched", rounds=3, **tables).run()
    job = Job(tmp_path / "watched", **tables)

    for rounds in (2, 3):
        async with watching(job.change(rounds=rounds), tmp_path / "tb") as it:
            await it.run()
            metrics = await aside(it.metrics.scrape)

    assert job.bits == unwatched.bits
    assert metrics("fedq_rounds_total") == 1
    assert metrics("fedq_run_rounds_done", name="watched") == 3
    assert metrics("fedq_worker_phase_seconds_count", phase="compute", slot="0") == 3 + 1
    assert metrics("fedq_worker_gpu_memory_bytes") is None
    (folder,) = (tmp_path / "tb").iterdir()
    expected = [(each["round"], pytest.approx(each["test_loss"])) for each in job.history]
    assert scalars(folder, "loss/test") == expected


async def test_a_private_run_shows_its_epsilon_and_no_loss(tmp_path):
    job = Job(tmp_path, privacy=NOISY)

    async with watching(job) as it:
        await it.run()
        metrics, page = await aside(it.metrics.scrape), await aside(it.page.get, "/")

    assert metrics("fedq_run_epsilon") == job.history[-1]["epsilon"]
    assert re.findall(r'data-curve="(\w+)"', page.text) == ["epsilon"]


@pytest.mark.parametrize("tables", [{}, {"privacy": NOISY}], ids=["plain", "private"])
async def test_late_clients_are_counted_and_a_private_run_gives_no_cause(tmp_path, url, tables):
    job = Job(tmp_path, model={"form": "recipe"}, round={"deadline": 0.01}, **tables)

    async with watching(job) as it:
        with pytest.raises(RunFailed):
            await it.run(url)  # It has no worker.
        metrics, page = await aside(it.metrics.scrape), await aside(it.page.get, "/")

    assert metrics("fedq_refused_updates_total", site=POOL, cause="late") == 3
    assert "left out client 0, 1, 2" in page.text
    assert ("within the deadline" in page.text) == (not tables)


class StandIn:
    """One worker on the real broker, which trains nothing."""

    def __init__(self, job, link):
        self._job, self._link = job, link

    async def take(self):
        self.delivery = await self._link.next_task()
        turn = Turn(self._job, self._link, decode(self.delivery.body, Task))
        environment = Environment(fedq="0", torch="0", device="<i>cpu", abilities=[])
        await turn.send(Claim, redelivered=self.delivery.redelivered, environment=environment)
        return turn


async def test_a_long_round_on_one_worker_is_a_backlog_and_retries_have_causes(tmp_path, url):
    job = Job(tmp_path, [4] * 12, model={"form": "recipe"})
    transport = RabbitTransport(url)

    async def play(it):
        worker = StandIn(job, link := await transport.worker_link(POOL))
        for cause in ("crash", "refusal"):
            await (await worker.take()).send(
                Result, outcome=Failed(reason=f"a {cause}", cause=cause)
            )
            await worker.delivery.ack()
        await worker.take()
        await link.close()  # With its task unfinished.
        worker = StandIn(job, link := await transport.worker_link(POOL))
        async with AsyncExitStack() as leaving:
            leaving.push_async_callback(link.close)
            while (turn := await worker.take()).task.round == 1:
                await turn.answer(turn.weights)  # It says that this took 9 seconds.
                await worker.delivery.ack()
            backlog = {"waiting": 11, "running": 1, "tasks": 12}
            await until(lambda: aside(lambda: it.metrics.backlog(POOL) == backlog))
            assert await aside(it.metrics.readiness) == READY
            return await aside(it.metrics.scrape), await aside(it.page.get, "/")

    async with watching(job) as it:
        metrics, page = await race(play(it), it.run(url))

    causes = ("crash", "refusal", "redelivered")
    assert [metrics("fedq_task_retries_total", cause=each) for each in causes] == [1, 1, 1]
    assert all(text in page.text for text in ("a crash", "a refusal", "its worker died"))
    assert "<i>" not in page.text


class Crowd(StatusSource):
    knows_its_runs = True

    def __init__(self):
        self._history = [
            {"round": n, "train_loss": 1 / n, "test_loss": 2 / n} for n in range(1, 10_001)
        ]
        self.histories_read = 0

    def runs(self):
        known = {"kind": "train", "owner": "ada", "round": 10_000, "rounds": 20_000}
        return [RunInfo(identifier=f"run-{n}", created=n, **known) for n in range(1000)]

    async def history(self, run):
        self.histories_read += 1
        return self._history

    async def recent(self, run):
        return self._history[-1:]


async def test_a_crowded_page_stays_small_and_draws_a_history_once():
    sites = [f"site-{n}" for n in range(200)]
    with capture_logs() as events:
        async with monitored(monitor_settings(None, "0", None), sites) as monitor:
            crowd = monitor.source = Crowd()
            server = server_in(events, "the status page")
            first, last = [(await aside(server.get, path)).text for path in ("/", "/?page=99")]
            await aside(server.get, "/")

    assert len(first) < 500_000
    assert first.count("<article") == last.count("<article") == 20
    assert crowd.histories_read == 40
    assert re.findall(r'data-site="(.*?)"', first) == sites
    assert ("run-999<" in first, "run-0<" in first, "run-0<" in last) == (True, False, True)


async def test_the_runs_of_an_earlier_releases_service_have_their_pages(tmp_path):
    state = shutil.copytree(TESTS / "fixtures" / "service-1", tmp_path / "state")

    async def read(monitor, server):
        await until(lambda: monitor.source.has_started)
        runs = {run.kind: run.identifier for run in monitor.source.runs()}
        paths = [*(f"/runs/{run}" for run in runs.values()), "/"]
        paths.append("/compare?" + "&".join(f"run={run}" for run in (*runs.values(), "gone")))
        return [await aside(server.get, path) for path in paths]

    with capture_logs() as events:
        async with monitored(monitor_settings(None, "0", None), [POOL]) as monitor:
            serving = serve(MemoryTransport(), ServiceSettings(state), monitor)
            answers = await race(read(monitor, server_in(events, "the status page")), serving)

    assert [answer.status for answer in answers] == [200] * 4
    trained, tested, _, compared = (answer.text for answer in answers)
    assert re.search(r"train.optimizer.name.*>adam<", trained)
    assert 'data-curve="test_accuracy"' in tested
    assert "There is no run <code>gone" in compared
