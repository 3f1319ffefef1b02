"""The same features through a learner, against the job file that says the same."""

import pytest
import torch
from sklearn.metrics import f1_score, matthews_corrcoef, recall_score
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import fedq
from fedq_coordinator.service.plans import check_plan
from fedq_coordinator.state.store import open_store
from support import oracle, own, zoo
from support.jobs import Job, examples

pytestmark = pytest.mark.usefixtures("thread_host")


@pytest.fixture(scope="module")
def connection(thread_host):
    with fedq.connect(device="cpu") as connection:
        yield connection


def dataset(x, y):
    return TensorDataset(torch.tensor(x), torch.tensor(y))


async def test_a_learner_takes_the_functions_themselves(tmp_path, connection):
    loss, optimizer = (
        {"name": "cross_entropy", "label_smoothing": 0.1},
        {"name": "rmsprop", "lr": 0.05},
    )
    job = Job(
        tmp_path, [20], "noisy", rounds=4, model={"freeze": "[01]"}, data={"validation": "test.npz"}
    )
    job.change(train={"step": "support.own:plain_step", "loss": loss, "optimizer": optimizer})
    model, (x, y) = oracle.start_from(job, zoo.noisy()), examples(50, seed=99)
    await job.change(strategy="support.own:Halfway").run()
    learner = connection.RemoteLearner(
        *(model, connection.RemoteDataset(dataset(*job.clients[0])), loss, 8, optimizer),
        validation_dataset=(held_out := connection.RemoteDataset(dataset(x, y))),
        train={"step": own.plain_step, "shuffle": False},
        evaluate={"metrics": ["f1", matthews_corrcoef]},
        checkpoints={"best": {"metric": "validation_f1", "mode": "min"}},
        freeze="[01]",
        strategy=own.Halfway(),
        progress=False,
    )

    history = learner.fit(4)

    assert all(each.requires_grad for each in model.parameters())
    assert_close(learner.get_model().state_dict(), job.weights, atol=0, rtol=0)
    chosen = model.eval()(torch.tensor(x)).argmax(1)
    assert history[-1]["validation_matthews_corrcoef"] == pytest.approx(
        matthews_corrcoef(y, chosen)
    )
    assert learner.test(held_out, metric="recall").value == pytest.approx(
        recall_score(y, chosen, average="macro")
    )
    for best in (learner.get_model("best"), fedq.load(learner.run, "best")):
        f1 = f1_score(y, best(torch.tensor(x)).argmax(1), average="macro")
        assert f1 == pytest.approx(min(record["validation_f1"] for record in history))


@pytest.mark.parametrize(
    ("model", "data", "reading", "train"),
    [
        (
            own.TwoHeads,
            {"factory": own.items, "args": {"form": "dict"}},
            {},
            {"step": own.two_heads_step},
        ),
        (
            own.TwoHeads,
            {"factory": own.items, "args": {"form": "nested"}},
            {},
            {"step": own.two_heads_step},
        ),
        (own.Tagger, {"factory": own.sequences}, {"collate": "pad"}, {}),
        (own.Tagger, {"factory": own.sequences}, {"collate": own.pad_with_nines}, {}),
    ],
    ids=["dicts", "two targets", "pad", "collate"],
)
def test_an_upload_trains_as_its_dataset_does(connection, model, data, reading, train):
    job = {"rounds": 1, "model": {"factory": model}, "data": data | reading | {"clients": 2}}
    run = connection.submit(job | {"train": train | {"batch_size": 2, "optimizer": fedq.SGD(0.1)}})
    run.wait()
    examples = connection.RemoteDataset(data["factory"](**data.get("args", {})), reading=reading)
    torch.manual_seed(0)
    learner = connection.RemoteLearner(
        model(), examples.federate(2), None, 2, fedq.SGD(0.1), train=train, progress=False
    )

    learner.fit(1)

    assert_close(learner.get_model().state_dict(), fedq.load(run).state_dict(), atol=0, rtol=0)


async def test_a_shared_service_imports_no_strategy_that_a_job_names(tmp_path, monkeypatch):
    job = await Job(tmp_path, rounds=1, strategy="support.own:Halfway").run()
    monkeypatch.setattr("fedq_common.code.load", pytest.fail)

    with (
        open_store(job.out / "state") as store,
        pytest.raises(fedq.NotAllowed, match="would run in the service"),
    ):
        check_plan(store.find_run().plan, [])
