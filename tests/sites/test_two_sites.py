"""Two sites with two workers each, in their own folders and processes, on a real broker."""

import asyncio
import csv
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from fedq_common.concurrency import race
from fedq_common.transport.rabbit import RabbitTransport
from fedq_worker.worker import Worker
from support import oracle, zoo
from support.jobs import Job, trusting
from support.processes import until
from support.proxy import Proxy
from support.sites import CLASSES, FEATURES, Site, SiteJob

MOMENTUM = {"optimizer": {"lr": 0.1, "momentum": 0.9}, "keep_optimizer_state": True}


def traces_of_records(site):
    """Each value as text, and each row in both widths of float."""
    rows = np.concatenate([site.train[0], site.test[0]])
    text = [repr(value).encode() for value in rows.ravel().tolist()]
    return [*text, *(row.astype(width).tobytes() for row in rows for width in ("f4", "f8"))]


def traces_of_state(files):
    return [tensor.numpy().tobytes() for file in files for tensor in load_file(file).values()]


def seen(traces, proxy):
    return [trace for trace in traces if any(trace in stream for stream in proxy.relayed)]


async def test_they_train_as_one_and_no_record_or_state_leaves_either(tmp_path, url, fleet):
    north = Site(tmp_path, "north", rows=40)
    south = Site(tmp_path, "south", lacks=0, order=["animal", *reversed(FEATURES)])
    job = SiteJob(tmp_path / "job", [north, south], rounds=2, train=MOMENTUM)
    model = oracle.start_from(job, zoo.mlp())

    async with Proxy(url) as proxy:
        workers = [
            fleet.start("worker", "--device=cpu", "--config", site.change(broker=proxy.url).file)
            for site in (north, north, south, south)
        ]
        await asyncio.gather(*(worker.logs("ready") for worker in workers))
        await job.run(broker=proxy.url)
        states = traces_of_state(north.states() + south.states())
        for pair in (workers[:2], workers[2:]):  # The other must find the state in the store.
            last = {w: [e["round"] for e in w.events("task started") if e["client"]] for w in pair}
            max(pair, key=lambda worker: last[worker][-1:]).kill()
        await job.run("rounds=4", broker=proxy.url)
        predict = fleet.start("predict", job.out, "--broker", proxy.url)
        await predict.succeeds()

    states += traces_of_state(north.states() + south.states())
    assert len(states) >= 16
    assert not seen([*states, *traces_of_records(north), *traces_of_records(south)], proxy)
    assert not [key for record in job.history for key in record if "data" in key or "state" in key]

    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)

    oracle.fed_avg(model, [north.train, south.train], rounds=4, optimizer=sgd, keep=True)
    assert_close(job.weights, model.state_dict())
    layout = json.loads((job.out / "layout.json").read_text())
    assert layout == {"features": FEATURES, "classes": CLASSES}

    last = job.history[-1]
    assert last["clients"] == ["north", "south"]
    everywhere = [np.concatenate(pair) for pair in zip(north.test, south.test, strict=True)]
    for scores, (x, y) in [
        (last, everywhere),
        (last["sites"]["north"], north.test),
        (last["sites"]["south"], south.test),
    ]:
        output = model(torch.tensor(x))
        assert scores["test_loss"] == pytest.approx(cross_entropy(output, torch.tensor(y)).item())
        assert scores["test_accuracy"] == pytest.approx((output.argmax(1).numpy() == y).mean())

    for site in (north, south):
        (file,) = site.state.glob("predictions/*/round-4/pets-test.csv")
        assert str(file.relative_to(site.state)) in predict.stdout
        lines, output = list(csv.DictReader(file.open())), model(torch.tensor(site.test[0]))
        assert [line["prediction"] for line in lines] == [CLASSES[i] for i in output.argmax(1)]
        assert_close(torch.tensor([float(line["output_2"]) for line in lines]), output[:, 2])
        assert not seen([line["output_2"].encode() for line in lines], proxy)


async def test_the_same_tap_does_see_the_records_and_state_of_the_pool(tmp_path, url):
    site = Site(tmp_path, "north")
    job = Job(tmp_path / "job", [], train=MOMENTUM, model={"form": "recipe"})
    job.change(data={"train": site.folder / "train.csv", "label": "animal"})

    async with Proxy(url) as proxy:
        worker = Worker(RabbitTransport(proxy.url), trusting("cpu"))
        await race(job.run(broker=proxy.url), worker.serve())

    blobs = (job.out / "state" / "blobs").iterdir()
    (state,) = [file for file in blobs if b"momentum_buffer" in file.read_bytes()]
    assert seen(traces_of_state([state]), proxy) == traces_of_state([state])
    assert len(seen(traces_of_records(site), proxy)) >= len(site.train[0])


@pytest.mark.slow
async def test_a_run_says_which_site_it_is_waiting_for(tmp_path, url, fleet):
    job = SiteJob(tmp_path / "job", [Site(tmp_path, "north"), Site(tmp_path, "south")], rounds=1)
    north, south = (["worker", "--device=cpu", "--config", site.file] for site in job.sites)
    fleet.start(*north, FEDQ_BROKER=url)

    run = fleet.run(job, "--broker", url)
    await until(lambda: run.events("no worker is serving site south"))
    fleet.start(*south, FEDQ_BROKER=url)

    await run.succeeds()
    assert "site south" in run.stdout
