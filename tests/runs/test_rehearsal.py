"""What would fail or go wrong in round one is named before it, and leaves the model alone."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedq
from fedq_common.errors import InvalidInput
from support import faulty
from support.awkward.stateful_layers import SetByFirstBatch, Teacher
from support.jobs import Job, examples


def job_of(folder, model, sizes=(16, 16), args=None, **tables):
    factory = {"factory": f"support.faulty:{model}", "args": args or {}}
    return Job(folder, sizes, **tables).change(model=factory)


@pytest.mark.parametrize(
    ("model", "sizes", "words"),
    [
        ("TrainsOtherwise", [16], "training fails on the first batch of 8"),
        ("Detached", [16], "no trainable parameter leads to the loss"),
        ("Undetached", [16], "detach what the model keeps"),
        ("Paired", [16, 19], "short last batch of client 1, which holds 3 of the 8"),
        ("Standardising", [16, 17], "holds 1 of the 8 examples that train.batch_size asks for"),
        ("CountsInAClass", [16], "changes CountsInAClass.calls, which cannot be reset"),
        ("CountsInAGlobal", [16], "changes the global _CALLS, which cannot be reset"),
        ("CountsInAnIterator", [16], "changes scales, which cannot be reset"),
        ("SetsItselfUp", [16], "sets bias from its first batch and notes that in is_set"),
    ],
)
async def test_a_model_that_could_not_train_is_refused(tmp_path, refusal, model, sizes, words):
    assert words in await refusal(job_of(tmp_path, model, sizes))


@pytest.mark.parametrize(
    ("model", "sizes"), [("Paired", [16, 18]), ("NeedsEight", [16]), ("Standardising", [18])]
)
async def test_batches_that_never_come_are_no_reason(tmp_path, with_workers, model, sizes):
    assert len((await job_of(tmp_path, model, sizes).run()).history) == 2


async def test_scoring_is_rehearsed_with_its_own_last_batch(tmp_path, refusal):
    job = job_of(tmp_path, "Squeezing", data={"test": "test.npz"})
    job.save("test.npz", *examples(17))

    assert "scoring fails on a batch of 1 from the test data" in await refusal(job)


@pytest.mark.parametrize(
    ("model", "args", "loss", "words"),
    [
        ("ending_in", {"last": "sigmoid", "outputs": 1}, "bce", "applies the sigmoid itself"),
        ("ending_in", {"last": "softmax"}, "nll", "cannot converge on the probabilities"),
        ("Base", {"outputs": 1}, "support.faulty:broadcasting", "with every label of the batch"),
    ],
)
async def test_a_loss_must_fit_by_meaning(tmp_path, refusal, model, args, loss, words):
    job = job_of(tmp_path, model, [16], args, train={"loss": loss})
    x, y = job.clients[0]
    job.save("0.npz", x, np.float32(y > 0))

    assert words in await refusal(job)


@pytest.mark.parametrize("rows", [4, 16])
async def test_the_first_axis_must_be_the_examples_whatever_its_size(tmp_path, refusal, rows):
    message = await refusal(job_of(tmp_path, "TimeFirst", [rows]))

    assert "first axis does not run over the examples" in message


@pytest.mark.parametrize(
    ("loss", "expected"),
    [("sum_of_outputs", False), ("pulling_apart", False), ("per_class", True), ("smoothed", True)],
)
async def test_only_a_loss_that_classifies_has_an_accuracy(tmp_path, with_workers, loss, expected):
    tables = {"train": {"loss": f"support.faulty:{loss}"}, "data": {"test": "test.npz"}}
    job = await job_of(tmp_path, "Base", **tables).run()

    assert ("test_accuracy" in job.history[-1]) == expected


@pytest.mark.parametrize(
    ("model", "args", "words"),
    [
        ("held_by_eval", {}, r"in eval mode \('0'\), but workers call train"),
        ("WarmingUp", {"in_tensor": False}, "training changes step, which is not in the state"),
        ("WarmingUp", {"in_tensor": True}, "training changes step, which is not in the state"),
        ("Stepped", {}, "training_step will not be used"),
        ("Unregistered", {}, "extras.* will not be trained or saved"),
        ("Remembering", {}, "training changes hidden, which is not in the state dict"),
        ("ending_in", {"last": "softmax"}, "applies the softmax itself"),
    ],
)
async def test_what_training_passes_over_is_said(tmp_path, with_workers, model, args, words):
    with pytest.warns(UserWarning, match=words):
        await job_of(tmp_path, model, args=args, rounds=1).run()


async def test_an_output_that_fits_only_in_train_mode_trains(tmp_path, with_workers):
    job = job_of(tmp_path, "SoftmaxInEval", train={"loss": "nll"})

    with pytest.warns(UserWarning, match="in eval mode it returns probabilities"):
        await job.run()

    assert job.history[1]["train_loss"] < job.history[0]["train_loss"]


@pytest.mark.parametrize(
    "factory", ["zoo:mlp", "zoo:normed", "zoo:noisy", "faulty:HoldsItselfInEval"]
)
async def test_an_ordinary_model_gets_no_warning(tmp_path, with_workers, factory):
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as said:
        await Job(tmp_path, model={"factory": f"support.{factory}"}, rounds=1).run()

    assert [str(each.message) for each in said if each.category is UserWarning] == []


@pytest.mark.usefixtures("thread_host", "with_workers")
class TestFromPython:
    @pytest.fixture
    def learner_of(self):
        def make(model, loss="cross_entropy", rows=16, **options):
            data = fed.RemoteDataset(TensorDataset(*map(torch.tensor, examples(rows))))
            return fed.RemoteLearner(model, data, loss, 8, progress=False, **options)

        with fedq.connect(device="cpu") as fed:
            yield make

    def test_the_users_model_and_generator_are_left_alone(self, learner_of):
        model = nn.Sequential(SetByFirstBatch(), Teacher(), nn.BatchNorm1d(6), faulty.Base())
        model[3].eval()
        before = {name: each.clone() for name, each in model.state_dict().items()}
        generator = torch.get_rng_state()

        learner_of(model)

        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert [layer.training for layer in model] == [True, True, True, False]
        assert all(each.grad is None for each in model.parameters())
        assert torch.get_rng_state().equal(generator)

    def test_each_fit_is_rehearsed_with_its_own_batches(self, learner_of):
        learner = learner_of(faulty.Paired())

        with pytest.raises(InvalidInput, match="training fails on the first batch of 7"):
            learner.fit(1, batch_size=7)

        assert len(learner.fit(1)) == 1

    def test_a_test_uses_the_loss_of_the_learner_that_asks(self, learner_of):
        (first := learner_of(faulty.Base())).fit(1)
        x, y = map(torch.tensor, examples(16))

        metric = learner_of(first.model_ref, faulty.per_class).test(batch_size=16)

        assert metric.value == pytest.approx(faulty.per_class(first.get_model()(x), y).item())

    def test_a_loss_that_workers_could_not_import(self, learner_of):
        with pytest.raises(InvalidInput, match="define it in a module of its own"):
            learner_of(faulty.Base(), lambda output, y: output.sum())

    def test_a_norm_that_clips_nothing(self, learner_of):
        with pytest.warns(UserWarning, match="no gradient is clipped"):
            learner_of(faulty.Base(), max_grad_norm=0.1).fit(1)
