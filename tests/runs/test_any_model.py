"""Models of every shape, from a job file to weights that plain PyTorch also reaches."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from structlog.testing import capture_logs
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from fedq import serde
from fedq_common.data.columns import call_for
from fedq_common.seeds import derive_seed
from support import oracle, zoo
from support.jobs import Job
from support.menagerie import SPECIMENS

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def plain_loss(output, labels):
    scores = output if isinstance(output, torch.Tensor) else output["logits"]
    if scores.ndim == 3:
        scores, labels = scores[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return functional.cross_entropy(scores, labels)


def eager_round(model, clients, style):
    """Two steps for each client, with the dropout that the seeds give."""
    ends = []
    for client, columns in enumerate(clients):
        replica = copy.deepcopy(model).train()
        optimizer = torch.optim.SGD(replica.parameters(), lr=0.1, momentum=0.9)
        for step in range(2):
            batch = {name: column[4 * step : 4 * step + 4] for name, column in columns.items()}
            args, kwargs = call_for(batch, style)
            torch.manual_seed(derive_seed(0, "dropout", str(client), step))
            optimizer.zero_grad()
            plain_loss(replica(*args, **kwargs), batch["y"]).backward()
            optimizer.step()
        ends.append(replica.state_dict())
    model.load_state_dict(oracle.average(ends, [len(each["y"]) for each in clients]))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, "recipe") for name in ("lstm", "two_inputs", "dicts", "tied", "gpt2_lora")),
        *((name, "graph") for name in ("small_vgg", "lstm", "dicts", "tied")),
        ("two_inputs", "code"),
        pytest.param("gpt2_lora", "graph", marks=pytest.mark.slow),
    ],
)
async def test_it_trains_as_eager_pytorch_does(tmp_path, name, form):
    specimen = SPECIMENS[name]
    clients = [specimen.columns(rows, seed=rows) for rows in (8, 7)]
    job = Job(tmp_path, [], rounds=1, model={"factory": specimen.factory, "form": form})
    for number, columns in enumerate(clients):
        save_file(columns, tmp_path / f"{number}.safetensors")
    job.change(
        data={"train": ["0.safetensors", "1.safetensors"]},
        train={"batch_size": 4, "optimizer": {"lr": 0.1, "momentum": 0.9}},
    )
    if clients[0]["y"].ndim == 2:
        job.change(train={"loss": "next_token"})
    model = oracle.start_from(job, specimen.build())

    await job.run()

    eager_round(model, clients, specimen.style)
    assert_close(job.weights, model.state_dict())


@pytest.mark.parametrize(("saved", "form"), [(lambda m: m, "graph"), (torch.jit.script, "code")])
async def test_a_file_written_by_serde_serves_as_the_model(tmp_path, saved, form):
    job, model = Job(tmp_path, train={"shuffle": False}), zoo.normed()
    job.clients[1] = tuple(each[:32] for each in job.clients[1])
    job.save("1.npz", *job.clients[1])
    (tmp_path / "net.pt").write_bytes(serde.from_torch_module(saved(model)))
    job.tables["model"] = {"file": "net.pt"}

    with capture_logs() as logs:
        await job.change().run()

    oracle.fed_avg(model, job.clients, rounds=2, optimizer=lambda p: torch.optim.SGD(p, lr=0.1))
    assert_close(job.weights, model.state_dict())
    assert [log["form"] for log in logs if log["event"] == "starting"] == [form]


async def test_weights_saved_by_torch_serve_as_well_as_safetensors(tmp_path):
    first, second = Job(tmp_path / "a"), Job(tmp_path / "b")
    model = oracle.start_from(first, zoo.mlp())
    torch.save(model.state_dict(), second.folder / "start.pt")
    second.change(model={"weights": "start.pt"}, train={"shuffle": False})

    assert (await first.run()).bits == (await second.run()).bits


@pytest.mark.parametrize(
    ("model", "content", "message"),
    [
        ({"file": "net.pt"}, {"bias": torch.zeros(1)}, "holds a dict, not a module"),
        ({"file": "net.pt"}, None, "cannot load"),
        ({"file": "net.pt", "factory": "a:b"}, None, "`factory` or `file`, and not both"),
        ({"factory": "support.zoo:mlp", "weights": "net.pt"}, zoo.mlp(), "not a saved state dict"),
    ],
)
async def test_a_file_that_is_not_what_its_key_needs(tmp_path, refusal, model, content, message):
    job = Job(tmp_path)
    (tmp_path / "net.pt").write_bytes(serde.from_torch(content) if content else b"rubbish")
    job.tables["model"] = model

    assert message in await refusal(job.change())


class TwoHeads(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        return {"coarse": -super().forward(x), "fine": super().forward(x)}


async def test_among_several_outputs_the_job_must_choose(tmp_path, refusal):
    job = Job(tmp_path)
    torch.save(TwoHeads(), tmp_path / "net.pt")
    job.tables["model"] = {"file": "net.pt"}
    assert "set model.output to one of 'coarse', 'fine'" in await refusal(job.change())

    await job.change(model={"output": "fine"}, train={"shuffle": False}).run()

    plain = nn.Linear(6, 3)
    plain.load_state_dict(torch.load(tmp_path / "net.pt", weights_only=False).state_dict())
    oracle.fed_avg(plain, job.clients, rounds=2, optimizer=lambda p: torch.optim.SGD(p, lr=0.1))
    assert_close(job.weights, plain.state_dict())


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(3, 1, batch_first=True)

    def forward(self, x, padding):
        mixed, _ = self.attention(x, x, x, key_padding_mask=padding)
        return {"logits": mixed[:, 0], "mixed": mixed}


def loss_on_logits(output, labels):
    return functional.cross_entropy(output["logits"], labels)


async def scored_with_a_mask(folder, loss):
    """The last line of the history, then plain PyTorch's logits for the same model, and labels."""
    x, y, model = torch.randn(8, 4, 3), torch.arange(8) % 3, Attending()
    padding = torch.arange(4) > y[:, None]
    job = Job(folder, [], rounds=1, train={"loss": loss})
    np.savez(folder / "padded.npz", **{"x.0": x, "x.1": padding, "y": y})
    torch.save(model, folder / "net.pt")
    job.tables["model"] = {"file": "net.pt", "form": "code"}
    await job.change(data={"train": "padded.npz", "test": "padded.npz"}).run()
    model.load_state_dict(job.weights)
    return job.history[-1], model(x, padding)["logits"], y


async def test_a_mask_of_booleans_hides_what_it_does_in_eager_pytorch(tmp_path):
    record, logits, y = await scored_with_a_mask(tmp_path, "cross_entropy")

    assert record["test_loss"] == pytest.approx(functional.cross_entropy(logits, y).item())


async def test_a_loss_of_ones_own_has_an_accuracy_when_the_model_returns_a_dict(tmp_path):
    record, logits, y = await scored_with_a_mask(tmp_path, f"{__name__}:loss_on_logits")

    assert record["test_accuracy"] == (logits.argmax(1) == y).float().mean().item()
