"""A user's step, loop, evaluation step, collate function and strategy."""

import copy
import sys
from functools import partial

import numpy as np
import pytest
import torch
from structlog.testing import capture_logs
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fedq
from support import oracle, own, zoo
from support.jobs import Job, examples
from support.own import named
from support.privacy import NOISY, QUIET
from support.sites import Site, SiteJob

SGD = partial(torch.optim.SGD, lr=0.1)
HELD_OUT = {"test": "test.npz"}


@pytest.mark.parametrize("strategy", ["fed_avg_w", "scaffold"])
async def test_a_step_that_does_the_usual_gives_the_same_bits_and_is_captured(
    tmp_path, device, strategy
):
    tables = {"factory": "noisy", "data": HELD_OUT, "strategy": strategy}
    usual = await Job(tmp_path / "usual", **tables).run(device=device)

    with capture_logs() as logs:
        job = await Job(tmp_path / "own", train=named(step="plain_step"), **tables).run(
            device=device
        )

    weights, history = job.bits
    assert all(1 / 3 < record.pop("train_confidence") < 1 for record in history)
    assert (weights, history) == usual.bits
    assert not [line for line in logs if line["log_level"] == "warning"]


async def test_a_loop_that_does_the_usual_gives_the_same_bits(tmp_path):
    sizes = (16, 24, 8)
    usual = await Job(tmp_path / "usual", sizes, "noisy", data=HELD_OUT).run()

    job = await Job(
        tmp_path / "own", sizes, "noisy", data=HELD_OUT, train=named(fit="plain_fit")
    ).run()

    assert job.bits[0] == usual.bits[0]
    for key in ("train_loss", "test_loss", "test_accuracy"):
        assert job.history[-1][key] == pytest.approx(usual.history[-1][key])
    assert job.history[-1]["train_batches"] == pytest.approx((16 * 2 + 24 * 3 + 8) / 48)


async def test_the_first_weights_and_the_arguments_make_fed_prox(tmp_path, device):
    built_in = await Job(tmp_path / "prox", strategy={"name": "fed_prox", "mu": 2.0}).run()
    job = Job(tmp_path / "own", train=named(step="anchored_step") | {"args": {"mu": 2.0}})

    assert_close((await job.run(device=device)).weights, built_in.weights)


async def test_state_lasts_over_rounds_and_a_resume_and_is_each_clients_own(tmp_path, device):
    train = named(step="counting_step") | {"schedule": {"name": "step", "gamma": 0.5}}
    job = Job(tmp_path, [8, 16], rounds=1, train=train)
    model = oracle.start_from(job, zoo.mlp())

    await job.run(device=device)
    await job.run("rounds=2", device=device)

    seen = iter([8, 8, 16, 16, 24, 32])
    options = {"optimizer": SGD, "lrs": [0.1, 0.05]}
    oracle.fed_avg(
        model,
        job.clients,
        rounds=2,
        loss=lambda *pair: cross_entropy(*pair) * (1 + next(seen) / 100),
        **options,
    )
    assert_close(job.weights, model.state_dict())
    told = [[record[f"train_{key}"] for key in ("round", "rate", "of_1")] for record in job.history]
    assert np.allclose(told, [[1, 0.1, 1], [2, 0.05, 1]])


async def test_ditto_scores_each_sites_own_model_and_keeps_it_there(tmp_path, with_workers):
    policy = {"allow": ["support.zoo:mlp", "support.own:ditto_fit", "support.own:ditto_scores"]}
    sites = [Site(tmp_path, name, policy=policy) for name in ("north", "south")]
    job = SiteJob(
        tmp_path / "job",
        sites,
        rounds=1,
        train=named(fit="ditto_fit"),
        evaluate=named(step="ditto_scores"),
    )
    start = oracle.start_from(job, zoo.mlp())

    await job.run()

    for site in sites:
        model = copy.deepcopy(start)

        def pulled(scores, y, model=model):
            pairs = zip(model.parameters(), start.parameters(), strict=True)
            return (
                cross_entropy(scores, y)
                + sum((a - b.detach()).square().sum() for a, b in pairs) / 2
            )

        train_on(
            model,
            zip(*(torch.tensor(each).split(8) for each in site.train), strict=True),
            lambda b, m=model: pulled(m(b[0]), b[1]),
        )
        x, y = map(torch.tensor, site.test)
        assert job.history[0]["sites"][site.name]["test_loss"] == pytest.approx(
            cross_entropy(model(x), y).item()
        )
        assert site.states()


def train_on(model, batches, loss_of):
    optimizer = SGD(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()
    return model.state_dict()


def job_on_factory(folder, model, data, **train):
    job = Job(folder, [], rounds=1, model=named(factory=model.__name__), train=train)
    job.tables["data"] = data
    return job, oracle.start_from(job, model())


@pytest.mark.parametrize("form", ["three", "nested", "dict", "label"])
async def test_a_batch_is_what_a_data_loader_gives(tmp_path, form):
    data = named(factory="items") | {"args": {"form": form}}
    job, model = job_on_factory(tmp_path, own.TwoHeads, data, **named(step="two_heads_step"))

    await job.run()

    step = partial(own.two_heads_step, model, ctx=None)
    assert_close(job.weights, train_on(model, DataLoader(own.items(form), 8), step))


def padded(batch):
    x, y = zip(*batch, strict=True)
    return pad_sequence(x, True), pad_sequence(y, True, -100)


@pytest.mark.parametrize(
    ("collate", "plain"), [("pad", padded), ("support.own:pad_with_nines", own.pad_with_nines)]
)
async def test_items_of_unequal_length_are_joined_batch_by_batch(tmp_path, collate, plain):
    data = named(factory="sequences") | {"collate": collate}
    job, model = job_on_factory(tmp_path, own.Tagger, data, batch_size=2)

    await job.run()

    batches = DataLoader(own.sequences(), 2, collate_fn=plain)
    assert_close(job.weights, train_on(model, batches, lambda b: cross_entropy(model(b[0]), b[1])))


async def test_under_dp_sgd_no_record_is_padded_to_anothers_length(tmp_path):
    data = named(factory="sequences") | {"collate": "pad"}
    job, model = job_on_factory(tmp_path, own.Tagger, data, batch_size=11)

    await job.change(privacy=QUIET | {"max_grad_norm": 10}, train={"shuffle": True}).run()

    def mean_loss(items):
        return sum(cross_entropy(model(x[None]), y[None]) for x, y in items) / 11

    assert_close(
        job.weights, train_on(model, [list(own.sequences())], mean_loss), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("has_labels", [False, True])
async def test_an_autoencoder_is_scored_by_its_own_step(tmp_path, has_labels):
    job = Job(
        tmp_path, [20], args={"classes": 6}, data={"test": "0.npz"}, train=named(step="reconstruct")
    )
    x = torch.tensor(job.clients[0][0])
    if not has_labels:
        np.savez(tmp_path / "0.npz", x=x.double())

    last = (await job.run()).history[-1]

    assert last["test_loss"] == pytest.approx(own.reconstruct(fedq.load(job.out), x, None).item())
    assert "test_accuracy" not in last


async def test_an_evaluation_step_gives_outputs_or_numbers(tmp_path):
    pair = Job(
        tmp_path / "pair",
        data=HELD_OUT,
        evaluate=named(step="flipped_scores") | {"metrics": "recall"},
    )
    numbers = Job(tmp_path / "numbers", data=HELD_OUT, evaluate=named(step="only_numbers"))

    last, bare = [(await job.run()).history[-1] for job in (pair, numbers)]

    x, y = map(torch.tensor, examples(50, seed=99))
    scores = -fedq.load(pair.out)(x)
    hits = (scores.argmax(1) == y).float()
    assert last["test_loss"] == pytest.approx(cross_entropy(scores, y).item())
    assert last["test_accuracy"] == pytest.approx(hits.mean().item())
    assert last["test_recall"] == pytest.approx(np.mean([hits[y == c].mean() for c in range(3)]))
    assert {k: v for k, v in bare.items() if "test" in k} == {
        "test_size": pytest.approx(x.abs().mean().item())
    }


async def test_what_a_loop_writes_to_a_frozen_tensor_is_kept(tmp_path):
    job = Job(tmp_path, [8], rounds=1, model={"freeze": "0.bias"}, train=named(fit="averaging_fit"))
    before = oracle.start_from(job, zoo.mlp())[0].bias[:3]

    weights = (await job.run()).weights

    assert_close(weights["0.bias"][:3], (before + weights["2.bias"]) / 2)


async def test_a_strategy_beside_the_job_uploads_a_scalar_past_the_compression(tmp_path):
    tables = {"rounds": 1, "compression": {"dtype": "bf16"}}
    job = Job(tmp_path / "own", strategy={"name": "support.own:Halfway", "share": 0.3}, **tables)
    built_in = Job(tmp_path / "usual", strategy={"name": "fed_avg_m", "server_lr": 0.3}, **tables)

    assert_close((await job.run()).weights, (await built_in.run()).weights, atol=1e-7, rtol=0)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", 'returned["oops"] = ctx.args["no such key"]'),
        ("text", "a str as 'oops', which cannot be recorded"),
        ("vector", "as 'oops', which cannot be recorded"),
        ("nan", "nan as 'oops'"),
        ("state", "ctx.state['notes'] holds a list"),
    ],
)
async def test_a_fault_in_a_step_is_named(tmp_path, failure, fault, message, late):
    train = named(step="returning") | {"args": {"fault": fault, "late": late}}

    assert message in await failure(Job(tmp_path, [8], train=train))


async def test_a_late_write_to_a_frozen_tensor_is_not_lost_in_silence(tmp_path, failure):
    train = named(step="returning") | {"args": {"fault": "frozen", "late": True}}

    assert "changed the frozen 0.bias" in await failure(
        Job(tmp_path, model={"freeze": "0"}, train=train)
    )


FIT, STEP = named(fit="plain_fit"), named(step="plain_step")


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"train": FIT, "strategy": "fed_prox"}, "fed_prox does not suit this job"),
        ({"train": FIT, "strategy": "scaffold"}, "with train.fit the loop is not fedq's"),
        ({"train": FIT, "privacy": NOISY}, "DP-SGD needs the loop"),
        ({"train": FIT | {"accumulate": 2}}, "nothing would use train.accumulate"),
        ({"train": FIT | STEP}, "`step` or `fit`, not both"),
        ({"train": {"args": {"mu": 1}}}, "train.args is for your own"),
        ({"train": {"step": "lightning"}}, "needs a LightningModule"),
        ({"train": named(step="counting_step"), "privacy": NOISY}, "ctx.state is refused"),
        ({"train": named(step="contrastive_step"), "privacy": NOISY}, "cannot be made private"),
        (
            {"train": STEP, "checkpoints": {"best": {"metric": "train_kl", "mode": "min"}}},
            "'train_kl'",
        ),
    ],
)
async def test_what_does_not_go_together_is_refused_by_name(tmp_path, failure, tables, message):
    assert message in await failure(Job(tmp_path, **tables))


async def test_unequal_items_need_a_collate_that_keeps_their_rows(tmp_path, failure):
    job, _ = job_on_factory(tmp_path, own.Tagger, named(factory="sequences"))

    assert 'or set collate = "pad"' in await failure(job)
    assert "one row for each item" in await failure(job, "data.collate=support.own:time_major")


def lightning_job(folder, rounds, **args):
    model = {"factory": "support.lightning_modules:Annealed", "args": args}
    job = Job(folder, rounds=rounds, model=model, train={"step": "lightning"})
    del job.tables["train"]["optimizer"]
    return job.change()


async def test_a_lightning_run_gains_rounds_unless_its_schedule_would_jump(tmp_path, failure):
    whole = await lightning_job(tmp_path / "whole", 3, epochs=3).run()
    fixed = await lightning_job(tmp_path / "fixed", 2, epochs=3).run()
    spanning = await lightning_job(tmp_path / "spanning", 2).run()

    assert (await fixed.run("rounds=3")).bits == whole.bits
    assert "reads the length of the run from its trainer" in await failure(spanning, "rounds=3")


async def test_each_run_loads_with_its_own_module_of_a_name_that_both_use(tmp_path, monkeypatch):
    activations = ("ReLU", "Tanh")
    for name in activations:
        job = Job(tmp_path / name, rounds=1, model={"factory": "two_projects:Net"})
        (job.folder / "two_projects.py").write_text(
            "from torch import nn\n\nclass Net(nn.Sequential):\n    def __init__(self):\n"
            f"        super().__init__(nn.Linear(6, 3), nn.{name}())\n"
        )
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", list(sys.path))
            await job.run()
        del sys.modules["two_projects"]

    loaded = [fedq.load(tmp_path / name / "out") for name in activations]

    del sys.modules["two_projects"]
    assert tuple(type(model[1]).__name__ for model in loaded) == activations
