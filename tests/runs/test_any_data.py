"""Each kind of data source, through a whole run."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from structlog.testing import capture_logs
from torch.nn import functional
from torch.testing import assert_close

from fedq_worker.trainer.pytorch import device_cache
from support import oracle, zoo
from support.jobs import Job, examples
from support.sites import CLASSES, FEATURES, write_table


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


async def test_tables_match_by_name_and_share_one_index_for_each_label(tmp_path):
    job = Job(tmp_path, data={"train": ["0.csv", "1.csv"], "label": "animal"})
    x, y = examples(30, seed=1)
    clients = [examples(20), (x[y > 0], y[y > 0])]
    write_table(tmp_path / "0.csv", *clients[0])
    write_table(tmp_path / "1.csv", *clients[1], order=["animal", *FEATURES[::-1]])
    model = oracle.start_from(job, zoo.mlp())

    await job.run()

    oracle.fed_avg(model, clients, rounds=2, optimizer=sgd)
    assert_close(job.weights, model.state_dict())
    layout = json.loads((job.out / "layout.json").read_text())
    assert layout == {"features": FEATURES, "classes": CLASSES}


@pytest.mark.parametrize("loss", ["cross_entropy", "l2", "support.zoo:weighted_loss"])
async def test_each_examples_loss_is_multiplied_by_its_weight(tmp_path, loss):
    x, y = examples(16)
    y = x[:, :3] if loss == "l2" else y
    weights = np.float32(np.arange(16) % 3)
    data = {"train": "w.npz", "test": "w.npz", "sample_weight": "importance"}
    job = Job(tmp_path, rounds=1, data=data, train={"loss": loss})
    np.savez(tmp_path / "w.npz", x=x, y=y, importance=weights)
    model = oracle.start_from(job, zoo.mlp())

    await job.run()

    def mean_loss(rows):
        one = functional.mse_loss if loss == "l2" else functional.cross_entropy
        output, targets = model(torch.tensor(x)), torch.tensor(y)
        return sum(weights[row].item() * one(output[row], targets[row]) for row in rows) / len(rows)

    optimizer = sgd(model.parameters())
    for rows in (range(8), range(8, 16)):
        optimizer.zero_grad()
        mean_loss(rows).backward()
        optimizer.step()
    assert_close(job.weights, model.state_dict())
    assert job.history[0]["test_loss"] == pytest.approx(mean_loss(range(16)).item())


async def test_an_image_folder_trains_and_moving_an_image_changes_the_job(tmp_path, refusal):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 4, 4, 3), np.uint8)
    for number, image in enumerate(pixels):
        (folder := tmp_path / "pets" / CLASSES[number // 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    job = Job(tmp_path, factory="tanh_conv", data={"train": "pets"})
    model = oracle.start_from(job, zoo.tanh_conv())

    await job.run()

    x = np.float32(pixels.transpose(0, 3, 1, 2)) / 255
    oracle.fed_avg(model, [(x, np.arange(6) // 2)], rounds=2, optimizer=sgd)
    assert_close(job.weights, model.state_dict())
    (tmp_path / "pets/cat/1.png").rename(tmp_path / "pets/dog/1.png")
    assert "data.train: the content" in await refusal(job, "rounds=3")


async def test_data_that_does_not_fit_is_streamed_to_the_same_bits(tmp_path, monkeypatch):
    held = await Job(tmp_path / "a", factory="noisy", data={"test": "test.npz"}).run()
    monkeypatch.setattr(device_cache, "free_bytes", lambda device: 100)

    with capture_logs() as logs:
        streamed = await Job(tmp_path / "b", factory="noisy", data={"test": "test.npz"}).run()

    assert {log["event"] for log in logs if "data" in log["event"]} == {"data streamed"}
    assert streamed.bits == held.bits


def factory_job(folder, **data):
    job = Job(folder, train={"epochs": 2})
    job.tables["data"] = {"factory": "support.zoo:jittered_data", **data}
    return job.change()


async def test_a_factorys_datasets_are_the_clients(tmp_path):
    job = factory_job(tmp_path, args={"sizes": [20, 9], "jitter": 0})
    model = oracle.start_from(job, zoo.mlp())

    await job.run()

    oracle.fed_avg(model, [examples(20), examples(9)], rounds=2, epochs=2, optimizer=sgd)
    assert_close(job.weights, model.state_dict())
    assert "test_accuracy" in job.history[0]
    assert "bytes_data" not in job.history[0]


@pytest.mark.processes
async def test_random_transforms_run_on_workers_with_the_same_bits_in_subprocesses(tmp_path):
    split = {"clients": 3, "partition": {"name": "k_labels", "k": 1}}
    plain = await factory_job(tmp_path / "a", args={"jitter": 0}, **split).run("rounds=1")
    inline = await factory_job(tmp_path / "b", **split).run("rounds=1")
    loaders = await factory_job(tmp_path / "c", loader_workers=2, **split).run("rounds=1")

    assert inline.bits == loaders.bits != plain.bits
    assert inline.history[0]["examples"] == 2 * 40


@pytest.mark.parametrize("odd_row", [[1, 1, 0], [0, 0, 0]])
async def test_every_row_of_one_hot_labels_is_checked(tmp_path, refusal, odd_row):
    job = Job(tmp_path, [20])
    x, y = job.clients[0]
    rows = np.eye(3)[y]
    rows[10] = odd_row
    job.save("0.npz", x, rows)

    assert "0.npz: cross_entropy needs each row of y to be" in await refusal(job)
