"""Workers on separate hosts and on GPUs, as the page, `fedq workers` and the logs name them."""

import asyncio
import re
from dataclasses import replace

import pytest
import torch
from playwright.async_api import expect
from structlog.testing import capture_logs
from yarl import URL

from fedq._worker import load_site
from fedq_common.transport.rabbit import RabbitTransport
from fedq_worker.worker import Worker
from monitoring.browser import needs_chromium, opened_tab
from monitoring.probes import Server, aside
from monitoring.services import Service, in_background
from support.hosts import Network
from support.jobs import PuppetJob, trusting
from support.processes import ALLOWED, until
from support.proxy import Proxy
from support.sites import Site


@needs_chromium
@pytest.mark.parametrize("fate", ["killed", pytest.param("unplugged", marks=pytest.mark.slow)])
async def test_a_lost_worker_is_named_by_its_host(tmp_path, url, fleet, fate):
    def chip(name):
        return tab.locator("[data-site=pool] .chip", has_text=name)

    def start(host, **variables):
        program, switch = network.add_host(host)
        broker = str(URL(url).with_host(switch).with_port(5672))
        options = "--device=cpu", "--broker", broker, *ALLOWED
        return fleet.start("worker", *options, program=program, **variables)

    job = PuppetJob(tmp_path, [8, 8], rounds=1)
    for client in range(2):
        job.tell(client, "wait", once=True)
    with Network() as network, capture_logs() as logs:
        workers = {"alder": start("alder"), "rack 7": start("birch", FEDQ_NAME="rack 7")}
        async with (
            Proxy(url, listener=network.listener()),
            Service(url, tmp_path).running() as service,
            opened_tab() as tab,
        ):
            ids = {name: (await its.logs("ready"))["worker"] for name, its in workers.items()}
            await tab.goto(service.page)
            run = await service.submit(job)
            for name in workers:
                await expect(chip(name)).to_contain_text(f"{ids[name]} busy")
            steps = await until(lambda: job.steps(0) and job.steps(1))
            (lost,) = (name for name, its in workers.items() if its.pid == steps[0][0])
            (live,) = workers.keys() - {lost}

            if fate == "killed":
                workers[lost].kill()
            else:
                network.unplug({"rack 7": "birch"}.get(lost, lost))

            await expect(chip(lost)).to_contain_text("lost")
            await expect(chip(live)).to_contain_text("busy")
            job.release()
            await aside(run.wait, None)
            again = f"client 1 issued again after a try on {lost} ({ids[lost]})"
            await expect(tab.locator("#failures")).to_contain_text(again)
            pool, _ = await service.workers("--json")

    assert [(each["name"], each["id"]) for each in pool["workers"]] == [(live, ids[live])]
    assert [(each["name"], each["id"]) for each in pool["lost"]] == [(lost, ids[lost])]
    told = [each for each in logs if each["event"] in ("worker lost", "task issued again")]
    assert {(each["event"], each["worker_name"]) for each in told} == {
        ("worker lost", lost),
        ("task issued again", lost),
    }
    assert {each["worker_name"] for each in workers[live].events("task started")} == {live}


async def test_a_gpu_is_labelled_and_a_private_site_names_no_host(tmp_path, url, gpu, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "secret-ward")
    south = replace(trusting("cpu"), site=load_site(Site(tmp_path, "south").file))
    settings = [replace(trusting(gpu), name="big"), trusting("cpu"), south]
    workers = [Worker(RabbitTransport(url), each) for each in settings]
    card = torch.cuda.get_device_name(0)

    async def serve():
        await asyncio.gather(*(worker.serve() for worker in workers))

    async def rows():
        lines = (await service.workers()).splitlines()[1:]
        found = {cells[1]: cells for line in lines if (cells := re.split(r"  +", line))}
        return found.keys() == {worker.id for worker in workers} and found

    with capture_logs():  # Or they would mix with what the command prints.
        async with Service(url, tmp_path).running() as service, in_background(serve()):
            listed = await until(rows)
            page = (await aside(Server(service.page).get, "/")).text

    on_gpu, on_cpu, private = (listed[worker.id] for worker in workers)
    assert on_gpu[:5] == ["pool", workers[0].id, "idle", "big", card]
    assert (on_cpu[3], on_cpu[4][:4]) == ("secret-ward", "cpu ")
    assert (private[0], private[3]) == ("south", "-")
    chips = dict(re.findall(r'id="worker-\w+-(\w+)"(.*?)</span>', page, re.DOTALL))
    assert [card in chips[worker.id] for worker in workers] == [True, False, False]
    assert ["secret-ward" in chips[worker.id] for worker in workers] == [False, True, False]


@pytest.mark.slow
async def test_the_workers_of_several_devices_add_theirs_to_the_name(url, fleet):
    parent = fleet.worker(url, "--device=cpu,cpu", "--name=box")

    ready = await until(lambda: len(parent.events("ready")) == 2 and parent.events("ready"))

    assert [each["worker_name"] for each in ready] == ["box/cpu"] * 2
