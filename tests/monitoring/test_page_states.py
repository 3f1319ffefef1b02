"""The page in Chromium while its coordinator starts, waits, stops and ends."""

import asyncio
from contextlib import suppress

import pytest
from playwright.async_api import expect
from structlog.testing import capture_logs
from yarl import URL

from fedq._api.run import Run, get_status
from fedq._cli.monitoring import monitor_settings
from fedq._run.command import run_job
from fedq._run.job_file import load_job
from fedq._run.local_cluster import ClusterSettings
from fedq._run.watching import watched
from fedq_common.concurrency import task_group
from fedq_common.errors import RunFailed
from fedq_common.transport.rabbit import RabbitTransport
from fedq_coordinator.monitoring import ending
from fedq_coordinator.state.outputs import read_history
from fedq_protos.reports import Failed
from fedq_worker.worker import Worker
from monitoring.browser import needs_chromium, opened_tab
from monitoring.probes import aside, server_in
from monitoring.services import Service
from support.jobs import PuppetJob, trusting
from support.processes import until
from support.proxy import Proxy
from support.sites import Site, SiteJob, serving

pytestmark = [needs_chromium, pytest.mark.processes]


def crashing_once(worker):
    real = worker._produce

    async def produce(task, fetch):
        if task.round == 1:
            worker._produce = real
            return Failed(reason="a crash on cue", cause="crash")
        return await real(task, fetch)

    worker._produce = produce
    return worker


async def test_a_runs_page_stays_true_through_a_restart_without_the_broker(tmp_path, url):
    job, service = PuppetJob(tmp_path, [8], rounds=10_000), Service(url, tmp_path)
    worker = crashing_once(Worker(RabbitTransport(url), trusting("cpu")))
    async with Proxy(url) as away:
        pass

    async with opened_tab() as tab:
        main, state = tab.locator("main"), tab.locator("#state")
        async with service.running():
            async with task_group() as group:
                group.create_task(worker.serve())
                run = await service.submit(job)
                await until(lambda: aside(lambda: len(run.history) > 2))
                worker.drain()
            await tab.goto(f"{service.page}/runs/{run.identifier}")
            await expect(main).to_contain_text("1 task not yet started")
            await expect(main).to_contain_text("no worker is serving site pool")
        done = len(read_history(tmp_path / "service" / "runs" / run.identifier))
        await expect(tab.get_by_role("alert")).to_contain_text("does not answer")
        await expect(state).to_have_text("no answer")

        async with service.starting() as monitor:
            assert (await tab.reload()).status == 503
            await expect(main).to_contain_text("Starting up")
            overview = await (await tab.request.get(service.page)).text()
            assert "Starting up" in overview
            assert "None yet" not in overview
            async with service.serving(monitor, away.url):
                await expect(state).to_contain_text("cannot reach the broker")
                await expect(tab.locator(".progress")).to_contain_text(f"round {done} of 10,000")
                await expect(tab.locator(".holdup")).to_contain_text("the broker")
                await expect(tab.locator("#failures")).to_contain_text("a crash on cue")

        async with service.running():
            await expect(state).to_have_text("ready")
            run = Run(service.line, (await aside(get_status, service.line, run.identifier)).run)
            await aside(run.stop)
            await expect(main).to_contain_text(f"It was stopped after round {done} of 10,000")
            await aside(run.delete)
            await expect(main.locator("h3")).to_have_text("Deleted")
            await expect(tab.get_by_role("alert")).to_be_hidden()
            await tab.goto(f"{service.page}/runs/mistyped")
            await expect(main.locator("h3")).to_have_text("No such run")


async def test_a_job_that_waits_for_a_site_is_listed_and_then_has_its_scores(tmp_path, url):
    south = Site(tmp_path, "south")
    job = SiteJob(tmp_path / "job", [south], evaluate={"metrics": ["auc"]})

    async with opened_tab() as tab, Service(url, tmp_path).running() as service:
        await tab.goto(service.page)
        submitting = asyncio.create_task(service.submit(job))
        waiting = tab.locator("#requests .card")
        await expect(waiting).to_contain_text("no worker is serving site south")
        await expect(waiting).to_contain_text(f"A request by {URL(url).user}")
        async with serving(url, south):
            run = await submitting
            *_, last = await aside(run.wait, None)
        await expect(waiting).to_have_count(0)
        await expect(tab.locator("#runs")).to_contain_text(f"auc {last['test_auc']:.4g}")
        await tab.locator("#runs a").click()
        score = tab.locator("[data-holder=south] [data-score=test_auc]")
        await expect(score).to_have_text(f"{last['sites']['south']['test_auc']:.4g}")


@pytest.mark.parametrize(
    ("order", "state", "told"),
    [
        ("", "finished", "Its best round is round"),
        ("raise", "failed", "client 1 has a bad day"),
        pytest.param("", "stopped", "round 0 of 2", marks=pytest.mark.slow),
    ],
)
async def test_even_a_hidden_tab_learns_how_fedq_run_ended(
    tmp_path, monkeypatch, order, state, told
):
    monkeypatch.setattr(ending, "_LONGEST_WAIT_SECONDS", 120)  # However busy the machine is.
    job = PuppetJob(tmp_path, [8, 8], data={"validation": "test.npz"})
    job.tell(0, "wait")
    job.tell(1, order)
    settings = load_job(job.file, [])

    async def command():
        with suppress(RunFailed):
            async with watched(settings, monitor_settings(None, "0", None)) as watch:
                cluster = ClusterSettings(None, None, "cpu", "warning")
                await run_job(settings, job.file, job.out, cluster, watch)

    with capture_logs() as events:
        async with opened_tab() as tab:
            running = asyncio.create_task(command())
            page = await until(lambda: server_in(events, "the status page"))
            await tab.goto(str(page.url))
            await expect(tab.locator(".holdup")).to_contain_text("client 0")
            await tab.evaluate(
                "Object.defineProperty(document, 'hidden', {value: true, configurable: true})"
            )
            if state == "stopped":
                running.cancel()
            job.release()
            await asyncio.wait([running])

            await tab.evaluate("delete document.hidden; refresh()")  # The server is gone.
            await expect(tab.locator("#state")).to_have_text(state)
            await expect(tab.locator("article .badge")).to_have_text(state)
            await expect(tab.locator("main")).to_contain_text(told)
            await expect(tab.get_by_role("alert")).to_be_hidden()
