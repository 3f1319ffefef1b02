"""The kinds of dataset that a site may offer."""

import asyncio
import csv
import json
from contextlib import asynccontextmanager

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from fedq._run.local_cluster import ClusterSettings, LocalCluster
from fedq._run.predict import predict_at_sites
from fedq._worker import load_site
from fedq_common.errors import InvalidInput, RunFailed
from fedq_common.transport.memory import MemoryTransport
from fedq_worker.worker import Worker, WorkerSettings
from support import oracle, zoo
from support.jobs import examples
from support.sites import CLASSES, FEATURES, Site, SiteJob, write_table


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


async def predict(job, dataset=None, split=None):
    cluster = ClusterSettings(None, None, "cpu", "warning", tuple(site.file for site in job.sites))
    await predict_at_sites(job.out, dataset, split, [], cluster)


async def test_a_site_may_hold_several_clients_and_keep_columns_to_itself(tmp_path):
    site = Site(tmp_path, "north")
    site.pets |= {"train": ["train.csv", "test.csv"], "features": ["f", "e", "d"]}
    job = SiteJob(tmp_path / "job", [site.change()], model={"args": {"inputs": 3}})
    model = oracle.start_from(job, zoo.mlp(inputs=3))

    await job.run()

    clients = [(x[:, [5, 4, 3]], y) for x, y in (site.train, site.test)]
    oracle.fed_avg(model, clients, rounds=2, optimizer=sgd)
    assert_close(job.weights, model.state_dict())
    assert job.history[0]["clients"] == ["north.0", "north.1"]
    assert json.loads((job.out / "layout.json").read_text())["features"] == ["f", "e", "d"]


async def test_a_sites_own_factory_gives_its_dataset(tmp_path):
    site = Site(tmp_path, "north", datasets={"pets": {"factory": "ward:load", "args": {"n": 20}}})
    (site.folder / "ward.py").write_text(
        "from support.jobs import examples\n"
        "def load(n): return {'train': list_of(n), 'validation': list_of(5)}\n"
        "def list_of(n):\n"
        "    import torch\n"
        "    return torch.utils.data.TensorDataset(*map(torch.tensor, examples(n)))\n"
    )
    job = SiteJob(tmp_path / "job", [site], early_stopping={"patience": 5})
    model = oracle.start_from(job, zoo.mlp())

    await job.run()

    oracle.fed_avg(model, [examples(20)], rounds=2, optimizer=sgd)
    assert_close(job.weights, model.state_dict())
    assert job.history[-1]["sites"]["north"]["validation_examples"] == 5
    assert (job.out / "best.safetensors").exists()


@pytest.mark.processes
async def test_sites_whose_factories_number_a_class_differently_are_refused(tmp_path):
    def site(name, classes):
        args = {"root": str(tmp_path), "train": [classes]}
        return Site(
            tmp_path, name, datasets={"pets": {"factory": "support.pets:splits", "args": args}}
        )

    job = SiteJob(tmp_path / "job", [site("north", "ant bee cow"), site("south", "ant cow")])

    with pytest.raises(InvalidInput, match="one class is 2 in site north but 1 in site south"):
        await job.run()


async def test_new_records_without_labels_are_predicted_with_the_sites_own_layers(tmp_path):
    site = Site(tmp_path, "north")
    x, y = examples(7, seed=5)
    write_table(site.folder / "new.csv", x, y, order=FEATURES[::-1])
    site.change(datasets={"pets": site.pets, "arrivals": {"predict": "new.csv"}})
    job = await SiteJob(tmp_path / "job", [site], rounds=1, personal={"layers": "2"}).run()

    await predict(job, "arrivals")

    model, (state,) = zoo.mlp(), site.states()
    own = {k.removeprefix("personal/"): v for k, v in load_file(state).items() if "personal" in k}
    assert not own["2.bias"].equal(job.weights["2.bias"])
    model.load_state_dict(job.weights | own)
    (file,) = site.state.glob("predictions/*/round-1/arrivals-predict.csv")
    lines, output = list(csv.DictReader(file.open())), model(torch.tensor(x))
    assert [line["prediction"] for line in lines] == [CLASSES[i] for i in output.argmax(1)]
    assert_close(torch.tensor([float(line["output_0"]) for line in lines]), output[:, 0])
    with pytest.raises(InvalidInput, match="no test examples; --split may be predict"):
        await predict(job, "arrivals", "test")


async def test_a_dataset_that_changes_size_in_mid_run_is_an_error(tmp_path):
    site = Site(tmp_path, "north")
    job = await SiteJob(tmp_path / "job", [site], rounds=1).run()
    write_table(site.folder / "train.csv", *examples(30))

    with pytest.raises(RunFailed, match="has 30 examples, but had 24 when the run began"):
        await job.run("rounds=2")


@asynccontextmanager
async def one_lasting_worker(site, monkeypatch):
    """Serves every command, as an operator's worker does."""
    transport = MemoryTransport()
    worker = Worker(transport, WorkerSettings("cpu", load_site(site.file), in_process=True))
    monkeypatch.setattr("fedq._run.local_cluster._embedded", lambda *_: LocalCluster(transport))
    serving = asyncio.create_task(worker.serve())
    try:
        yield
    finally:
        worker.drain()
        await serving


def predicted(site, name):
    files = site.state.glob(f"predictions/*/*/{name}*.csv")
    lines = [line for file in files for line in csv.DictReader(file.read_text().splitlines())]
    return {int(line["row"]): float(line["output_0"]) for line in lines}


def expected(job, x):
    model = zoo.mlp()
    model.load_state_dict(job.weights)
    return pytest.approx(dict(enumerate(model(torch.tensor(x))[:, 0].tolist(), 1)), abs=1e-6)


async def test_each_prediction_reads_the_records_as_they_are_now(tmp_path, monkeypatch):
    site = Site(tmp_path, "north")
    job = SiteJob(tmp_path / "job", [site], rounds=1)
    async with one_lasting_worker(site, monkeypatch):
        await job.run()
        for seed, rows in enumerate([12, 5]):
            x, y = examples(rows, seed)
            write_table(site.folder / "test.csv", x, y)

            await predict(job)

            assert predicted(site, "pets-test") == expected(job, x)


async def test_a_mended_file_is_read_again_by_the_worker_that_it_failed(tmp_path, monkeypatch):
    site = Site(tmp_path, "north", datasets={"pets": {"train": "pets.csv", "label": "y"}})
    table = site.folder / "pets.csv"
    table.write_text("a,b,c,d,e,f,y\n1,2,3,4,5,6,22\n")
    job = SiteJob(tmp_path / "job", [site], rounds=1)
    async with one_lasting_worker(site, monkeypatch):
        with pytest.raises(RunFailed, match="a label is out of range"):
            await job.run()
        table.write_text(table.read_text().replace("22", "2"))

        await job.run()

    assert len(job.history) == 1


async def test_predictions_for_a_divided_file_name_its_own_rows(tmp_path):
    site = Site(tmp_path, "north")
    site.pets["clients"] = 2
    job = await SiteJob(tmp_path / "job", [site.change()], rounds=1).run()

    await predict(job, split="train")

    assert predicted(site, "pets-train") == expected(job, site.train[0])


class Squeezed(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


async def test_a_model_that_squeezes_its_output_predicts_a_last_batch_of_one(tmp_path):
    pets = {"train": "pets.npz", "test": "pets.npz"}
    site = Site(tmp_path, "north", datasets={"pets": pets}, policy={"models": ["code"]})
    x, model = torch.randn(9, 6), Squeezed(6, 1)
    np.savez(site.folder / "pets.npz", x=x, y=x[:, 0])
    job = SiteJob(tmp_path / "job", [site], rounds=1, train={"loss": "l2"})
    torch.save(model, job.folder / "net.pt")
    job.tables["model"] = {"file": "net.pt"}
    await job.change().run()

    await predict(job)

    model.load_state_dict(job.weights)
    assert_close(torch.tensor([*predicted(site, "pets-test").values()]), model(x))


async def test_a_site_may_order_its_classes(tmp_path):
    site = Site(tmp_path, "north")
    site.pets["classes"] = CLASSES[::-1]
    job = SiteJob(tmp_path / "job", [site.change()], rounds=1)
    model = oracle.start_from(job, zoo.mlp())

    await job.run()

    oracle.fed_avg(model, [(site.train[0], 2 - site.train[1])], rounds=1, optimizer=sgd)
    assert_close(job.weights, model.state_dict())


async def test_a_sites_labels_may_be_one_hot(tmp_path):
    site = Site(tmp_path, "north", datasets={"pets": {"train": "pets.npz"}})
    np.savez(site.folder / "pets.npz", x=site.train[0], y=np.eye(3)[site.train[1]])
    job = SiteJob(tmp_path / "job", [site], rounds=1)
    model = oracle.start_from(job, zoo.mlp())

    await job.run()

    oracle.fed_avg(model, [site.train], rounds=1, optimizer=sgd)
    assert_close(job.weights, model.state_dict())
