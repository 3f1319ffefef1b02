"""The whole pipeline against outputs recorded from SecretFlow 1.13.0b0, where those are at hand."""

import json
from collections import defaultdict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from fedq_common.errors import InvalidInput
from fedq_common.tensors import Spec, under
from fedq_common.updates.packing import unpack_all
from support.jobs import Job, PulledJob
from support.processes import TESTS

REFERENCE = TESTS.parent.parent / "shared" / "reference" / "secretflow"
if not REFERENCE.is_dir():
    pytest.skip("needs the recorded outputs of SecretFlow", allow_module_level=True)

ROUNDS = json.loads((REFERENCE / "rounds.json").read_text())
CLOSE = {"atol": 1e-5, "rtol": 0}


def arrays(name):
    with np.load(REFERENCE / name) as archive:
        return {key: torch.from_numpy(value) for key, value in archive.items()}


def dense(upload, like):
    return unpack_all(upload, {name: Spec.of(value) for name, value in like.items()})


@pytest.mark.parametrize(
    "run", [run for run in ROUNDS["runs"] if run["fedq_must_match"]], ids=lambda run: run["name"]
)
async def test_uploads_residuals_and_final_weights_match(tmp_path, wiretap, run):
    inputs, recorded = arrays("rounds/inputs.npz"), arrays(f"rounds/{run['name']}.npz")
    start = under("init", inputs)
    save_file(start, tmp_path / "start.safetensors")
    job = Job(tmp_path, [1, 1], "tanh_conv", rounds=3, model={"weights": "start.safetensors"})
    for client in (0, 1):
        job.save(f"{client}.npz", inputs[f"c{client}/x"], inputs[f"c{client}/y"])
    train = {
        "steps": run["train_steps"],
        "batch_size": ROUNDS["model"]["batch_sizes"],
        "shuffle": False,
        "keep_optimizer_state": True,
        "optimizer": run["optimizer"] | {"name": run["optimizer"]["name"].lower()},
    }
    strategy = {"name": run["strategy"], **run["params"]}

    await job.change(train=train, strategy=strategy, round={"clients_per_task": 1}).run()

    for call in run["calls"]:
        number, client = call["round"], call["client"]
        upload = dense(wiretap.tensors(number + 1, client), like=start)
        assert_close(upload, under(f"r{number}/c{client}/up", recorded), **CLOSE)
        if residual := under(f"r{number}/c{client}/residual", recorded):
            state = wiretap.tensors(number + 1, client, "state")
            assert_close(under("strategy", state), residual, **CLOSE)
    for client in (0, 1):
        assert_close(job.weights, under(f"final/c{client}", recorded), **CLOSE)
    assert [record["examples"] for record in job.history] == [
        sum(call["num_sample"] for call in run["calls"] if call["round"] == number)
        for number in range(3)
    ]


def sparsifier_cases():
    by_strategy = defaultdict(list)
    for case in json.loads((REFERENCE / "sparsifiers.json").read_text()):
        key = "sparsity" if case["op"] == "stc" else "threshold"
        by_strategy[f"fed_{case['op']}", key, case[key]].append(case)
    return [
        pytest.param(*how, cases, id=f"{how[0]}-{how[2]}") for how, cases in by_strategy.items()
    ]


def expected_of(case, recorded):
    if "keeps_none" in case["flags"]:  # fedq keeps one: the largest, and of equals the last.
        flat = recorded[case["input"]].flatten()
        last = len(flat) - 1 - flat.abs().flip(0).argmax()
        return (flat * (torch.arange(len(flat)) == last)).reshape(recorded[case["input"]].shape)
    return recorded[case["output"] + "/stable" * ("tie_at_cut" in case["flags"])]


@pytest.mark.parametrize(("name", "key", "value", "cases"), sparsifier_cases())
async def test_every_sparsifier_case_is_what_a_worker_uploads(
    tmp_path, wiretap, name, key, value, cases
):
    recorded = arrays("sparsifiers.npz")
    inputs = {f"weights.{index}": recorded[case["input"]] for index, case in enumerate(cases)}
    pull = torch.cat([tensor.flatten() for tensor in inputs.values()])
    shapes = [list(tensor.shape) for tensor in inputs.values()]
    job = PulledJob(tmp_path, [pull.numpy()], shapes=shapes, strategy={"name": name, key: value})
    if value == 1:
        with pytest.raises(InvalidInput, match="should be less than 1"):
            await job.run()
        return

    await job.run()

    uploaded = dense(wiretap.tensors(1, 0), like=inputs)
    for tensor, case in zip(inputs, cases, strict=True):
        assert_close(uploaded[tensor], expected_of(case, recorded), atol=0, rtol=1e-6)
