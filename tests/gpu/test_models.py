"""Whatever a model does, a GPU ends with the CPU's weights."""

import gc

import pytest
import torch
from structlog.testing import capture_logs
from torch.testing import assert_close

from fedq_worker.trainer.pytorch import cuda_graphs, inference
from fedq_worker.trainer.pytorch.devices import open_device
from support.jobs import Job

RECIPE, GRAPH = {"form": "recipe"}, {"form": "graph"}


def job_of(folder, factory, model=RECIPE, sizes=(20, 17), **tables):
    job = Job(folder, sizes, data={"test": "test.npz"}, round={"clients_per_task": 2})
    return job.change(model={"factory": f"support.gpu_models:{factory}"} | model, **tables)


async def warnings_of(job, device):
    with capture_logs() as logs:
        await job.run(device=device)
    return [line.get("reason", line["event"]) for line in logs if line["log_level"] == "warning"]


@pytest.mark.parametrize(
    ("factory", "model", "tables", "warning"),
    [
        ("RebuildsATable", RECIPE, {}, "reads tables.8"),
        ("FillsABuffer", RECIPE, {}, "reads table,"),
        ("FillsABuffer", RECIPE | {"args": {"empty": True}}, {}, "reads table,"),
        ("NamesALayerTwice", RECIPE, {}, None),
        ("NamesALayerTwice", GRAPH, {}, None),
        ("shares_a_buffer", RECIPE, {}, None),
        ("shares_a_buffer", RECIPE, {"train": {"channels_last": True}}, None),
        ("Sequences", GRAPH, {}, None),
        ("pools_adaptively", RECIPE, {}, "not deterministic"),
        ("NamesALayerTwice", RECIPE, {"train": {"loss": "support.gpu_models:WeightedLoss"}}, None),
    ],
)
async def test_it_trains_as_on_the_cpu(tmp_path, gpu, factory, model, tables, warning):
    on_cpu = await job_of(tmp_path / "cpu", factory, model, **tables).run()
    on_gpu = job_of(tmp_path / "gpu", factory, model, **tables)

    warnings = await warnings_of(on_gpu, gpu)

    assert [warning in each for each in warnings] == ([True] if warning else []), warnings
    assert_close(on_gpu.weights, on_cpu.weights, atol=1e-4, rtol=1e-4)
    assert on_gpu.history[-1]["test_loss"] == pytest.approx(on_cpu.history[-1]["test_loss"], 1e-4)


async def test_capture_needs_little_memory_and_without_that_steps_are_eager(
    tmp_path, pretend_gpu, with_workers
):
    async def run(name):
        gc.collect()
        pretend_gpu.card.peak = pretend_gpu.card.allocated
        job = job_of(tmp_path / name, "deep", sizes=[64], rounds=1, train=train)
        warnings = await warnings_of(job, "cuda")
        return job.bits, pretend_gpu.card.peak, warnings

    train = {"optimizer": "adam", "keep_optimizer_state": False, "batch_size": 32}
    with_workers(capture=False)
    bits, eager_peak, _ = await run("eager")
    assert not pretend_gpu.replays
    with_workers(capture=True)
    captured_bits, captured_peak, no_warnings = await run("captured")
    pretend_gpu.change(capacity=eager_peak)
    crowded_bits, _, warnings = await run("crowded")

    assert (captured_bits, no_warnings, crowded_bits) == (bits, [], bits)
    assert eager_peak < captured_peak < 1.5 * eager_peak
    assert ["out of memory" in each for each in warnings] == [True]


@pytest.mark.parametrize("lacking", ["--cache-mb", "the host has too little"])
async def test_a_model_is_not_captured_where_that_cannot_pay(
    tmp_path, monkeypatch, pretend_gpu, with_workers, lacking
):
    if lacking == "--cache-mb":
        with_workers(cache_bytes=10**6)
    else:
        monkeypatch.setattr(cuda_graphs, "free_bytes", lambda device: 10**6)

    warnings = await warnings_of(job_of(tmp_path, "deep", rounds=1), "cuda")

    assert lacking in warnings[0]
    assert not pretend_gpu.replays


def test_float32_means_float32_and_no_kernel_needs_a_compiler(gpu, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)

    open_device(torch.device(gpu, 0))

    assert torch.backends.cudnn.conv.fp32_precision != "tf32"
    assert torch.backends.cudnn.rnn.fp32_precision != "tf32"
    kernels = torch._C._dispatch_dump("aten::bmm").splitlines()
    assert all("RegisterCUDA" in line for line in kernels if line.startswith("CUDA:"))


async def test_scoring_that_lacks_the_memory_of_a_graph_gets_it(
    tmp_path, monkeypatch, pretend_gpu, with_workers
):
    def crowded(*arguments, **options):
        if pretend_gpu.replays:
            pretend_gpu.forget()
            raise torch.OutOfMemoryError("CUDA out of memory")
        return evaluate(*arguments, **options)

    evaluate = inference.evaluate
    monkeypatch.setattr(inference, "evaluate", crowded)

    job = await job_of(tmp_path, "NamesALayerTwice", rounds=4).run(device="cuda")

    assert [record["test_loss"] > 0 for record in job.history] == [True] * 4
    assert not pretend_gpu.replays
