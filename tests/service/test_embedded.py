"""What an embedded connection promises its caller's process."""

import logging
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import structlog
import torch
from safetensors.torch import load_file
from torch import nn

import fedq
from support.cluster import wait_for
from support.learning import QUIET, assert_same_bits, records, weights
from support.processes import TESTS, is_running
from support.service_fixture import EPOCHS, SETTINGS


@pytest.mark.processes
def test_importing_fedq_and_asking_for_help_do_not_import_torch():
    script = (
        "import sys, fedq, fedq._cli, fedq._api.tables; fedq.SGD, fedq.NotFound;"
        "fedq._cli.app(['--help'], standalone_mode=False); assert 'torch' not in sys.modules"
    )

    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_every_exported_name_exists_and_every_error_has_one_base():
    exported = [getattr(fedq, name) for name in dir(fedq)]
    errors = [each for each in exported if isinstance(each, type) and issubclass(each, Exception)]

    assert len(errors) == 10
    assert all(issubclass(each, fedq.FedqError) for each in errors)


def test_the_callers_settings_and_module_are_left_alone(embedded, capfd):
    def settings():
        return (
            torch.get_rng_state().tolist(),
            random.getstate(),
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
            structlog.is_configured(),
            list(logging.root.handlers),
        )

    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3), nn.Dropout()).eval()
    torch.set_num_threads(2)
    torch.use_deterministic_algorithms(False)
    before, untrained = settings(), weights(model)

    learner = embedded.RemoteLearner(model, embedded.RemoteDataset(records()), **QUIET)
    learner.fit(1)
    embedded.RemoteLearner(learner.model_ref, learner.remote_dataset, **QUIET).test()

    assert settings() == before
    assert capfd.readouterr() == ("", "")
    assert_same_bits(weights(model), untrained)
    assert learner.get_model() is model
    assert not model.training
    assert not model[0].weight.equal(untrained["0.weight"])


class Sleepy(nn.Linear):
    def __init__(self, switch):
        super().__init__(6, 3)
        self.switch = str(switch)

    def forward(self, x):
        if Path(self.switch).exists():
            time.sleep(1)
        return super().forward(x)


def test_a_step_that_does_not_end_raises(embedded, tmp_path):
    data = embedded.RemoteDataset(records())
    learner = embedded.RemoteLearner(Sleepy(tmp_path / "on"), data, form="code", **QUIET)
    (tmp_path / "on").touch()

    with pytest.raises(fedq.TimedOut, match=r"step of run .* did not end"):
        learner.fit(1, timeout=0.3)

    learner.run.stop()


def test_a_device_that_no_worker_has_is_an_error_and_not_a_fallback(embedded, store):
    data = embedded.RemoteDataset(records())
    learner = embedded.RemoteLearner(store(embedded).ref, data, device="gpu", **QUIET)

    with pytest.raises(fedq.RunFailed, match="device gpu was asked for, but site pool offers cpu"):
        learner.fit(1)


@pytest.mark.processes
@pytest.mark.parametrize("fixture", sorted(TESTS.glob("fixtures/service-*")), ids=lambda p: p.name)
def test_a_stored_service_opens_and_finishes_its_run(fixture, tmp_path):
    shutil.copytree(fixture, tmp_path / "state")
    others = set(psutil.Process().children())

    with fedq.connect(state=tmp_path / "state", device="cpu") as fed:
        (host,) = set(psutil.Process().children()) - others
        tested, unfinished = sorted(fed.get_runs(), key=lambda run: run.kind)
        unfinished.wait()
        (model,), data = fed.get_available_models(), fed.RemoteDataset("stored")
        learner = fed.RemoteLearner(model, data.federate(2), **SETTINGS)
        resumed = weights(learner.get_model())
        learner.fit(EPOCHS)

        # Its first rounds may have been trained by another build of torch.
        torch.testing.assert_close(resumed, weights(learner.get_model()), rtol=1e-4, atol=1e-5)
        assert len(unfinished.history) == EPOCHS
        assert 0 < fed.get_metric(tested).value <= 1
        assert_same_bits(fed.fetch_dataset(data).labels, records().tensors[1])

    wait_for(lambda: not is_running(host))
    with pytest.raises(fedq.InvalidInput, match="closed"):
        fed.get_runs()


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.own = nn.LazyLinear(4), nn.Linear(4, 3)

    def forward(self, left, right):
        return self.own(self.shared(torch.cat([left, right], 1)).tanh())


def test_named_inputs_personal_layers_and_compression_work_together(embedded, tmp_path):
    x, y = records().tensors
    columns = {"left": x[:, :2], "right": x[:, 2:]}
    data = embedded.RemoteDataset(fedq.TensorDataset(columns, y))
    learner = embedded.RemoteLearner(
        Pair(),
        data.federate(2),
        personal={"layers": ["own"]},
        compression={"dtype": "bf16"},
        form="code",
        **QUIET,
    )

    learner.fit(2)

    learner.run.export(tmp_path)
    model, losses = learner.get_model(), []
    for client in "01":
        own = load_file(tmp_path / "model.personal" / f"{client}.safetensors")
        model.load_state_dict(own, strict=False)
        losses.append(nn.functional.cross_entropy(model(**columns), y).item())
    assert losses[0] != losses[1]
    assert learner.test().value == pytest.approx(sum(losses) / 2)
    assert_same_bits(embedded.fetch_dataset(data).columns, columns)
    with pytest.raises(fedq.RunFailed, match="2 clients, each with its own model"):
        learner.predict(columns)
