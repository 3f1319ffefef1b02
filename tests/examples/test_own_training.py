"""The examples of users' own training: from a job file, from Python and at two private sites."""

import copy
import runpy
import sys
import tomllib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import fedq
from fedq._api.model_formats import export_model
from fedq._worker import load_site
from fedq_common.concurrency import race
from fedq_common.transport.rabbit import RabbitTransport
from fedq_worker.worker import Worker, WorkerSettings
from support import tiny_models
from support.examples import Example
from support.jobs import as_toml

SITES = ("north", "south")
# With the tiny model that stands in for a pretrained one, and a figure that must be recorded.
SMALL = {
    "gan/job.toml": (None, "train_generator_loss"),
    "moon/job.toml": (None, "test_matthews_corrcoef"),
    "lightning/job.toml": (None, "test_accuracy"),
    "flower/job.toml": (None, "test_accuracy"),
    "unet/job.toml": (None, "test_dice"),
    "lora/job.toml": ("llama", "test_perplexity"),
    "lora/t5.toml": ("t5", "test_perplexity"),
    "tagging/job.toml": ("distilbert", "test_f1"),
}


@pytest.fixture(autouse=True)
def _own_modules():
    yield
    for name in ("gan", "moon", "classifier", "client", "unet", "sentences"):
        sys.modules.pop(name, None)


def write(path, tables):
    path.write_text("".join(f"{key} = {as_toml(value)}\n" for key, value in tables.items()))
    return path


def small(name, parent):
    folder, file = name.split("/")
    example = Example(folder, parent, file)
    tables = tomllib.loads(example.file.read_text()) | {"rounds": 2}
    if family := SMALL[name][0]:
        tables["model"]["pretrained"] = model = str(tiny_models.saved(family, parent / family))
        tables["train"]["steps"] = 2
        if "args" in tables["data"]:
            tables["data"]["args"]["tokenizer"] = model
    write(example.file, tables)
    return example, tables


def move_to_sites(example, tables):
    """Each site gets one client's data, and allows just the functions that the job names."""
    data, own = (
        tables["data"],
        [tables["model"], tables.get("train", {}), tables.get("evaluate", {})],
    )
    values = (
        each
        for table in own
        for value in table.values()
        for each in (value if isinstance(value, list) else [value])
    )
    policy = {"allow": [each for each in values if isinstance(each, str) and ":" in each]}
    held = {key: data[key] for key in ("test", "validation", "factory", "args") if key in data}
    for place, name in enumerate(SITES):
        dataset = held | ({"train": data["train"][place]} if "train" in data else {})
        site = {"name": name, "state": f"{name}-state", "policy": policy}
        yield load_site(
            write(
                example.folder / f"{name}.toml",
                site | {"datasets": {"own": dataset} if dataset else {}},
            )
        )
    reading = {key: data[key] for key in data.keys() - held.keys() - {"train", "clients"}}
    reading |= {"sites": [*SITES]} | ({} if "flower" in tables["model"] else {"dataset": "own"})
    write(example.file, tables | {"data": reading})


@pytest.mark.parametrize("name", SMALL)
async def test_from_a_job_file_from_python_and_at_two_sites(tmp_path, url, thread_host, name):
    example, tables = small(name, tmp_path)
    key = SMALL[name][1]

    await example.run()
    with fedq.connect(device="cpu") as connection:
        history = (run := connection.submit(example.file)).wait()
        from_python = fedq.load(run).state_dict()

    assert_close(from_python, load_file(example.out / "model.safetensors"), atol=0, rtol=0)
    assert history[-1][key] == example.history[-1][key] > 0

    sites, example.out = list(move_to_sites(example, tables)), tmp_path / "at-sites"
    workers = [
        Worker(RabbitTransport(url), WorkerSettings("cpu", site=site, in_process=True))
        for site in sites
    ]
    await race(example.run(broker=url), *(worker.serve() for worker in workers))

    first, last = example.history
    assert last["clients"] == [*SITES]
    assert last[key] > 0
    assert name.startswith("gan") or last["test_loss"] < first["test_loss"]


async def test_moon_as_its_paper_has_it(tmp_path):
    example = Example("moon", tmp_path)
    await example.run("rounds=3", "train.shuffle=false", "train.steps=2")

    functional, net = torch.nn.functional, sys.modules["moon"].Net
    torch.manual_seed(0)
    model = net()
    previous = dict.fromkeys(SITES, copy.deepcopy(model))
    for number in range(3):
        for site in SITES:
            data, local = np.load(example.folder / f"{site}.npz"), copy.deepcopy(model)
            optimizer = torch.optim.SGD(local.parameters(), lr=0.05, momentum=0.9)
            batches = zip(
                *(torch.tensor(data[k]).split(32)[2 * number :][:2] for k in "xy"), strict=True
            )
            for x, y in batches:
                features = local.body(x)
                near, far = (
                    (functional.cosine_similarity(features, m.body(x).detach()) / 0.5).exp()
                    for m in (model, previous[site])
                )
                optimizer.zero_grad()
                (
                    functional.cross_entropy(local.head(features), y)
                    - (near / (near + far)).log().mean()
                ).backward()
                torch.nn.utils.clip_grad_norm_(local.parameters(), 5)
                optimizer.step()
            previous[site] = local
        north, south = (previous[site].state_dict() for site in SITES)
        model.load_state_dict({name: (north[name] + south[name]) / 2 for name in north})
    assert_close(fedq.load(example.out).state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
async def test_a_lightning_module_trains_as_under_its_own_trainer(tmp_path):
    import lightning

    example = Example("lightning", tmp_path)
    await example.run(
        "rounds=3", "data.train='north.npz'", "train.shuffle=false", "train.accumulate=3"
    )

    train, validation = (
        DataLoader(
            TensorDataset(*map(torch.tensor, np.load(example.folder / f"{name}.npz").values())), 32
        )
        for name in ("north", "validation")
    )
    assert len(train) % 3 == 0  # Lightning would divide fewer last batches by 3 too.
    torch.manual_seed(0)
    model = sys.modules["classifier"].Classifier()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, accumulate_grad_batches=3, **quiet)
    trainer.fit(model, train, validation)
    assert_close(fedq.load(example.out).state_dict(), model.state_dict())
    for name in ("loss", "accuracy"):
        expected = trainer.callback_metrics[f"val_{name}"].item()
        assert example.history[-1][f"validation_{name}"] == pytest.approx(expected, 1e-5)


def with_flowers_own_arithmetic(make, rounds):
    from flwr.server.strategy.aggregate import aggregate, weighted_loss_avg

    clients = [make(name) for name in "012"]
    arrays = clients[0].get_parameters({})
    for _ in range(rounds):
        arrays = aggregate([make(name).fit(copy.deepcopy(arrays), {})[:2] for name in "012"])
    scores = [client.evaluate(arrays, {}) for client in clients]
    loss = weighted_loss_avg([(examples, loss) for loss, examples, _ in scores])
    return {str(place): torch.tensor(array) for place, array in enumerate(arrays)}, loss


DYING = """
import client
from support.own import die_once

def make(client_id):
    made = client.make(client_id)
    fit = made.fit

    def dying(parameters, config):
        trained = fit(parameters, config)
        die_once((client_id, config["server_round"]) == ("1", 2) and config["mark"])
        return trained

    made.fit = dying
    return made
"""


async def test_a_flower_client_gives_flowers_result_through_a_killed_worker(tmp_path, url, fleet):
    example = Example("flower", tmp_path)
    (example.folder / "dying.py").write_text(DYING)
    mark, path = (
        tmp_path / "killed",
        {"PYTHONPATH": f"{example.folder}:{sys.modules['support'].__path__[0]}/.."},
    )
    doomed = fleet.worker(url, "--allow=dying:make", **path)

    async def take_over():
        await doomed.status()
        await Worker(
            RabbitTransport(url), WorkerSettings("cpu", trusts=bool, in_process=True)
        ).serve()

    changes = "rounds=3", "model.flower=dying:make", f"train.args.mark={mark}"
    await race(example.run(*changes, broker=url), take_over())

    arrays, loss = with_flowers_own_arithmetic(
        runpy.run_path(example.folder / "client.py")["make"], 3
    )
    assert mark.exists()
    assert_close(load_file(example.out / "model.safetensors"), arrays, atol=1e-12, rtol=0)
    assert example.history[-1]["test_loss"] == pytest.approx(loss, 1e-12)


async def test_the_u_net_finds_its_discs_and_runs_in_onnx_runtime(tmp_path):
    import onnxruntime

    example = Example("unet", tmp_path)
    await example.run()

    (file,) = export_model(example.out, "onnx", tmp_path / "onnx", "last", overwrite=False)

    assert example.history[-1]["test_dice"] > 0.8
    x = torch.randn(3, 3, 32, 32)
    (found,) = onnxruntime.InferenceSession(file).run(None, {"x": x.numpy()})
    assert_close(torch.tensor(found), fedq.load(example.out)(x), atol=1e-4, rtol=1e-4)
    for format, message in {
        "onnx": "exists; choose another",
        "peft": "for a model with adapters",
    }.items():
        with pytest.raises(fedq.InvalidInput, match=message):
            export_model(example.out, format, tmp_path / "onnx", "last", overwrite=False)


@pytest.mark.slow
async def test_a_real_model_learns_dates_on_a_default_worker(tmp_path, url):
    import peft
    from transformers import AutoTokenizer

    example = Example("lora", tmp_path, "t5.toml")
    worker = Worker(RabbitTransport(url), WorkerSettings("cpu", in_process=True))

    await race(example.run(broker=url), worker.serve())

    export_model(example.out, "peft", tmp_path / "adapter", "last", overwrite=False)
    assert example.history[-1]["bytes_down"] < example.history[0]["bytes_down"] / 100
    model = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(tmp_path / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(model.active_peft_config.base_model_name_or_path)
    prompt = tokenizer("Note: The audit starts on 17 March 2019.\nDate:", return_tensors="pt")
    assert "2019-03-17" in tokenizer.decode(model.generate(**prompt, max_new_tokens=16)[0])
