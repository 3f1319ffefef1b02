"""DP-SGD from a job file."""

import re
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch import nn

from fedq import serde
from fedq._budget import budget
from fedq._run import display
from fedq_common import strategies
from fedq_common.errors import InvalidInput, RunFailed
from fedq_common.privacy import accounting
from fedq_common.privacy.objections import model_objection
from fedq_common.strategies.fed_avg_w import FedAvgW
from fedq_common.transport.memory import MemoryTransport
from fedq_coordinator.engine import Engine
from fedq_coordinator.state import privacy_cost
from fedq_worker.trainer import executor
from fedq_worker.trainer.pytorch.dp_sgd import client
from support import zoo
from support.jobs import Job, PulledJob, examples
from support.privacy import NOISY, QUIET, rdp_epsilon


async def test_epsilon_adds_up_over_rounds_workers_and_a_restart(tmp_path):
    privacy = NOISY | {"noise_multiplier": 1.5}
    job = Job(tmp_path, [25], train={"steps": 25, "batch_size": 1}, rounds=30, privacy=privacy)

    await job.run()
    await job.run("rounds=90")

    assert job.history[0]["epsilon"] == pytest.approx(rdp_epsilon((1.5, 0.04, 25)))
    assert job.history[-1]["epsilon"] == pytest.approx(7.329111, abs=1e-5)
    assert display._headline(job.history) == "epsilon 7.329"
    assert "epsilon 7.33 spent in 90 of 90 rounds" in budget(job.out)


async def test_empty_batches_are_noised_counted_and_never_redrawn(tmp_path, monkeypatch):
    sizes, draw = [], client.poisson_sample

    def watched(*args):
        sample = draw(*args)
        if not zoo.in_rehearsal():
            sizes.append(len(sample))
        return sample

    monkeypatch.setattr(client, "poisson_sample", watched)
    job = PulledJob(tmp_path, [[0] * 20_000], [20], privacy=NOISY | {"max_grad_norm": 0.5})

    await job.change(train={"steps": 100, "batch_size": 1}).run()

    assert len(sizes) == 100
    assert 8 < sizes.count(0) < 68
    # Had empty steps gone without noise, this would be a fifth lower.
    assert np.std(job.values) == pytest.approx(2 * 0.5 * 100**0.5, rel=0.035)
    assert job.history[0]["epsilon"] == pytest.approx(rdp_epsilon((2, 0.05, 100)))
    assert job.history[0]["examples"] == 100


async def test_the_sum_is_divided_by_the_expected_batch_and_not_the_real_one(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "poisson_sample", lambda rows, _: np.arange(rows)[:3])
    job = PulledJob(tmp_path, [[3, 4]], [20], privacy=QUIET)

    await job.change(train={"steps": 1, "batch_size": 10}).run()

    assert job.values == pytest.approx([3 * 0.6 / 10, 3 * 0.8 / 10], abs=1e-5)


@pytest.mark.parametrize(
    ("form", "strategy"),
    [("graph", "fed_avg_w"), ("code", "fed_avg_g"), ("recipe", "scaffold"), ("recipe", "fed_buff")],
)
async def test_with_whole_batches_and_no_noise_it_is_ordinary_training(tmp_path, form, strategy):
    tables = {"model": {"form": form}, "train": {"batch_size": 40}, "strategy": {"name": strategy}}
    sizes = [20] if strategy == "fed_buff" else [20, 33]
    plain = await Job(tmp_path / "plain", sizes, **tables).run()

    private = Job(tmp_path / "private", sizes, privacy=QUIET | {"max_grad_norm": 50}, **tables)
    await private.run()

    torch.testing.assert_close(private.weights, plain.weights, rtol=0, atol=1e-5)
    assert "train_loss" not in private.history[0]


async def test_the_same_seed_gives_other_noise(tmp_path):
    first, second = [await Job(tmp_path / n, [20], rounds=1, privacy=NOISY).run() for n in "ab"]

    assert not any(first.weights[name].equal(value) for name, value in second.weights.items())


async def test_a_target_is_met_by_each_client_and_cannot_be_stretched(tmp_path):
    job = Job(tmp_path, [20, 64, 0], rounds=3, privacy={"epsilon": 2.0, "accountant": "rdp"})

    await job.run()

    spent = [record["epsilon"] for record in job.history]
    assert spent[0] < spent[1] < 1.98 < spent[2] <= 2
    with pytest.raises(InvalidInput, match="rounds was 3, now 4, but the noise spreads"):
        await job.run("rounds=4")
    with ExitStack() as resources:
        run = await job.stored_run(resources)
        noise, delta = run.plan.privacy.noise, 1 / 840
        assert 1.98 < rdp_epsilon((noise["0"], 8 / 20, 9), delta=delta) <= 2
        assert 1.98 < rdp_epsilon((noise["1"], 8 / 64, 24), delta=delta) <= 2
        assert privacy_cost.cost_so_far(run) == privacy_cost.cost_of(run.plan)
        run.amend(
            run.plan.model_copy(update={"job": run.plan.job.model_copy(update={"rounds": 4})}), {}
        )
        with pytest.raises(RunFailed, match="target was spent on 3 rounds"):
            await Engine(run, MemoryTransport(), job.out).execute()


async def test_metrics_are_noised_charged_and_given_with_their_uncertainty(tmp_path):
    tables = {"data": {"test": "test.npz"}, "train": {"optimizer": {"lr": 0}, "batch_size": 4000}}
    job = Job(tmp_path, [4000], rounds=3, privacy=NOISY | {"metric_epsilon": 1.0}, **tables)
    job.save("test.npz", *examples(2000))

    await job.run()

    model, noise = zoo.mlp(), accounting.noise_for(1.0, 1e-5, 1, 9, "rdp")
    model.load_state_dict(job.weights)
    (x, y), (train_x, train_y) = (map(torch.tensor, e) for e in (examples(2000), job.clients[0]))
    exact = {
        "train_loss": (nn.functional.cross_entropy(model(train_x), train_y), 10 * noise / 4000),
        "test_loss": (nn.functional.cross_entropy(model(x), y), 10 * noise / 2000),
        "test_accuracy": ((model(x).argmax(1) == y).float().mean(), noise / 2000),
    }
    for key, (value, deviation) in exact.items():
        errors = [abs(record[key] - value.item()) / deviation for record in job.history]
        assert 1e-3 < max(errors) < 6.5
        assert job.history[0][f"{key}_uncertainty"] == pytest.approx(2 * deviation)
    assert rdp_epsilon((noise, 1, 9)) == pytest.approx(1, abs=0.01)
    assert job.history[-1]["epsilon"] == pytest.approx(rdp_epsilon((2, 1, 3), (noise, 1, 9)))
    assert " ± " in display._headline(job.history)


async def test_one_record_moves_a_noised_loss_by_a_bounded_amount(tmp_path):
    privacy = QUIET | {"metric_epsilon_per_batch": 1e4}
    job = PulledJob(tmp_path, [[1]], [1], privacy=privacy, data={"test": "test.npz"})
    job.save("test.npz", np.float32([[-2], [-1e9], [1e9], [-4]] * 50), np.zeros(200))

    await job.run()

    assert job.history[0]["test_loss"] == pytest.approx((2 + 10 + 0 + 4) / 4, abs=0.03)


async def test_class_names_must_be_listed_and_not_found_in_the_data(tmp_path):
    job = Job(tmp_path, [20], factory="lazy", rounds=1, privacy=NOISY)
    x, y = job.clients[0]
    job.save("0.npz", x, np.array(["a", "b", "c"])[y])
    with pytest.raises(InvalidInput, match=r"list every possible class as data\.classes"):
        await job.run()

    assert len((await job.change(data={"classes": ["a", "b", "c"]}).run()).history) == 1


async def test_buffers_learn_nothing_from_the_records(tmp_path):
    job = Job(tmp_path, [20], rounds=1, privacy=NOISY)

    await job.change(model={"factory": "support.privacy:Summing", "form": "recipe"}).run()

    assert not job.weights["seen"].any()


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.BatchNorm1d(6), r"0 \(BatchNorm1d\) mixes the records of a batch; use GroupNorm"),
        (nn.InstanceNorm1d(4, track_running_stats=True), r"0 \(InstanceNorm1d\) keeps statistics"),
        (nn.Embedding(3, 3, max_norm=1), r"0 \(Embedding\) rewrites the rows"),
    ],
)
def test_layers_that_mix_or_keep_records_are_named(layer, message):
    assert re.search(message, model_objection(nn.Sequential(layer, zoo.mlp())))


class ByFunction(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        mean, variance = x.new_zeros(6), x.new_ones(6)
        return super().forward(nn.functional.batch_norm(x, mean, variance, training=self.training))


async def test_batch_norm_is_refused_as_a_layer_and_as_a_graphs_operator(tmp_path):
    with pytest.raises(InvalidInput, match=r"1 \(BatchNorm1d\) mixes.*GroupNorm"):
        await Job(tmp_path, factory="normed", privacy=NOISY).run()

    job = Job(tmp_path, privacy=NOISY)
    (tmp_path / "net.pt").write_bytes(serde.from_torch_module(ByFunction()))
    job.tables["model"] = {"file": "net.pt", "form": "graph"}
    with pytest.raises(InvalidInput, match=r"aten\.batch_norm mixes.*GroupNorm"):
        await job.change().run()


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"privacy": {}}, "give `epsilon` or `noise_multiplier`"),
        ({"privacy": NOISY | {"epsilon": 1}}, "and not both"),
        ({"privacy": {"noise_multiplier": 0}}, "privacy.noise_multiplier"),
        ({"privacy": NOISY | {"delta": 1}}, "privacy.delta"),
        ({"privacy": {"epsilom": 1}}, "did you mean 'epsilon'"),
        ({"privacy": NOISY, "data": {"train": ["0.npz", "./0.npz"]}}, "0.npz more than once"),
        ({"privacy": NOISY, "data": {"validation": "1.npz"}}, "validation is also a training file"),
        ({"privacy": NOISY, "train": {"shuffle": False}}, "remove train.shuffle"),
        ({"privacy": NOISY, "round": {"clients_per_task": 2}}, "remove round.clients_per_task"),
    ],
)
async def test_settings_that_make_no_sense_are_refused(tmp_path, tables, message):
    with pytest.raises(InvalidInput, match=message):
        await Job(tmp_path, **tables).run()


@pytest.mark.parametrize("error", [InvalidInput, RunFailed], ids=["rehearsal", "worker"])
async def test_a_strategy_cannot_go_over_the_data_more_often_than_is_counted(
    tmp_path, monkeypatch, error
):
    class Twice(FedAvgW):
        def local_update(self, client):
            if error is InvalidInput or not zoo.in_rehearsal():
                client.sum_gradients()
            return super().local_update(client)

    monkeypatch.setitem(strategies.BUILT_IN, "twice", Twice)

    with pytest.raises(error, match="the strategy twice goes over the data twice"):
        await Job(tmp_path, [20], privacy=NOISY, strategy={"name": "twice"}).run()


async def test_an_older_worker_refuses_by_name_and_a_missing_opacus_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "ABILITIES", executor.ABILITIES - {"privacy"})
    with pytest.raises(RunFailed, match="too old for: privacy"):
        await Job(tmp_path / "a", [20], privacy=NOISY).run()

    monkeypatch.setattr(accounting, "find_spec", lambda _: None)
    with pytest.raises(InvalidInput, match=r"pip install 'fedq\[privacy\]'"):
        await Job(tmp_path / "b", [20], privacy=NOISY).run()


async def test_the_history_does_not_say_why_a_client_was_left_out(tmp_path):
    job = Job(tmp_path, [8, 8], rounds=1, model={"factory": "support.privacy:Telltale"})
    job.change(privacy={"noise_multiplier": 1.0, "accountant": "rdp"}, round={"min_clients": 1})
    x, y = job.clients[1]
    x[4, 0] = 777
    job.save("1.npz", x, y)

    await job.run()

    assert job.history[0]["left_out"] == [{"client": "1"}]
