"""What must hold whichever strategy a job names."""

import asyncio

import pytest
import torch
from structlog.testing import capture_logs
from torch.testing import assert_close

from fedq_common.strategies import BUILT_IN
from support import oracle, zoo
from support.jobs import Job, PuppetJob, examples
from support.processes import until

KEPT_MOMENTUM = {
    "optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.5},
    "keep_optimizer_state": True,
}
STATEFUL = {
    "optimizer state": {"strategy": {"name": "fed_prox", "mu": 0.1}, "train": KEPT_MOMENTUM},
    "fed_avg_g": {"strategy": "fed_avg_g", "train": KEPT_MOMENTUM},
    "fed_scr": {"strategy": {"name": "fed_scr", "threshold": 0.5}},
    "fed_stc": {"strategy": {"name": "fed_stc", "sparsity": 0.8}},
    "fed_avg_m": {"strategy": "fed_avg_m", "compression": {"top_k": 0.2, "dtype": "int8"}},
    "fed_adam": {"strategy": "fed_adam", "personal": {"batch_norm": True}},
    "fed_yogi": {"strategy": "fed_yogi", "personal": {"layers": ["net.4"]}},
    "fed_adagrad": {"strategy": "fed_adagrad"},
    "scaffold": {"strategy": "scaffold"},
}


def sampled_job(folder, name, factory="noisy", **tables):
    settings = {"rounds": 12, "round": {"fraction": 0.7}, "data": {"test": "test.npz"}}
    sizes = [24, 40, 17, 32, 24, 9]
    job = Job(folder, sizes, factory, strategy=name, **settings)
    for client, rows in enumerate(sizes):  # Drawn like the test set, without a client's marks.
        job.save(f"{client}.npz", *examples(rows, client))
    return job.change(**tables)


@pytest.mark.parametrize("name", BUILT_IN)
async def test_it_learns_with_its_defaults_batch_norm_and_sampling(tmp_path, name):
    with capture_logs() as logs:
        job = await sampled_job(tmp_path, name, rounds=20).run()

    assert not [line for line in logs if line["log_level"] == "warning"]
    assert job.history[-1]["test_loss"] < 0.9 * job.history[0]["test_loss"]
    assert job.weights["1.running_var"].min() > 0
    zoo.noisy().load_state_dict(job.weights, strict=True)


@pytest.mark.parametrize("name", BUILT_IN)
async def test_on_a_gpu_it_ends_as_on_the_cpu(tmp_path, name, gpu):
    def job(folder):
        # With one client at work, no order of arrival can matter.
        lone = {"strategy": {"name": name, "buffer_size": 1}, "round": {"fraction": 0.1}}
        return sampled_job(folder, name, "mlp", rounds=3, **(lone if name == "fed_buff" else {}))

    with capture_logs() as logs:
        on_gpu = await job(tmp_path / "gpu").run(device=gpu)

    assert not [line for line in logs if line["log_level"] == "warning"]
    assert_close(on_gpu.weights, (await job(tmp_path / "cpu").run()).weights, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", BUILT_IN)
async def test_buffers_pass_through_no_compressor_and_no_server_optimizer(tmp_path, name):
    """After one step from the same weights, every strategy has FedAvg's statistics."""
    job = Job(tmp_path, [8, 8, 8], "normed", rounds=1, strategy=name)
    if name == "fed_buff":
        job.change(strategy={"name": name, "buffer_size": 3})
    if not BUILT_IN[name].compresses:
        job.change(compression={"dtype": "int8"})
    model = oracle.start_from(job, zoo.normed())

    await job.run()

    inputs = [model[0](torch.tensor(x)).detach() for x, _ in job.clients]
    variances = torch.stack([0.9 + 0.1 * each.var(0) for each in inputs])
    robust = name in ("median", "trimmed_mean")
    assert_close(
        job.weights["1.running_var"], variances.median(0)[0] if robust else variances.mean(0)
    )


@pytest.mark.parametrize("name", ["fed_avg_g", "fed_avg_u", "fed_prox", "fed_yogi", "scaffold"])
async def test_groups_change_no_bit(tmp_path, name):
    singly, grouped = (
        sampled_job(tmp_path / str(size), name, rounds=3, round={"clients_per_task": size})
        for size in (1, 4)
    )

    assert (await singly.run()).bits == (await grouped.run()).bits


@pytest.mark.parametrize(
    "tables",
    [
        {"strategy": "scaffold", "compression": {"top_k": 0.3}},
        {"strategy": {"name": "fed_stc", "sparsity": 0.5}},
        {"strategy": {"name": "fed_scr", "threshold": 0.3}},
        {"strategy": "median", "compression": {"dtype": "int8"}},
        {"strategy": "fed_avg_g"},
    ],
    ids=str,
)
async def test_a_bfloat16_model_stays_one(tmp_path, tables):
    job = await sampled_job(tmp_path, "fed_avg_w", "half_precision", **tables).run()

    assert {tensor.dtype for tensor in job.weights.values()} == {torch.bfloat16}
    assert job.history[-1]["test_loss"] < job.history[0]["test_loss"]


async def test_killing_and_replacing_every_worker_changes_no_stateful_strategys_bits(
    tmp_path, url, fleet
):
    jobs = [
        PuppetJob(tmp_path / name, [20, 33, 12, 9], round={"fraction": 0.75}).change(**tables)
        for name, tables in STATEFUL.items()
    ]
    workers = await fleet.workers(url, 2)
    for job in jobs:
        await job.run(broker=url)
        (job.stage / "steps").unlink()
        for client in range(4):
            job.change(rounds=5).tell(client, "wait")

    running = asyncio.gather(*(job.run(broker=url) for job in jobs))
    await until(lambda: sum(len(job.steps(client)) for job in jobs for client in range(4)) == 2)
    for worker in workers:
        worker.kill()
    for job in jobs:
        job.release()
    await fleet.workers(url, 2)
    await running

    for name, job in zip(STATEFUL, jobs, strict=True):
        assert job.bits == await job.unbroken(), name


async def test_a_client_whose_result_is_discarded_keeps_its_old_state(tmp_path, wiretap):
    job = PuppetJob(tmp_path, [20, 33], rounds=1, round={"min_clients": 1})
    await job.change(train={"steps": 2, **KEPT_MOMENTUM}).run()
    state = wiretap.content(1, 1, "state")
    job.tell(1, "nan")
    await job.run("rounds=2")

    assert job.history[1]["clients"] == ["0"]
    assert state in [path.read_bytes() for path in (job.out / "state" / "blobs").iterdir()]
    job.tell(1, "")
    await job.run("rounds=3")
    batches = [rows for _, rows in job.steps(1)]
    assert batches[:2] != batches[2:4] == batches[4:]
