"""One coordinator process among several users, through restarts."""

import asyncio
import signal

import aio_pika
import nbclient
import nbformat
import pytest
import torch

import fedq
from fedq_protos.service import Hello, Refusal
from fedq_protos.wire import decode, encode
from support import zoo
from support.cluster import wait_for
from support.learning import QUIET, assert_same_bits, records, weights
from support.processes import TESTS


@pytest.fixture(scope="module")
def bob(cluster):
    with cluster.connect("bob") as connection:
        yield connection


@pytest.fixture(scope="module")
def ops(cluster):
    with cluster.connect("ops") as connection:
        yield connection


def test_others_may_train_on_a_dataset_but_never_get_its_records(ada, bob, ops, store):
    data = bob.RemoteDataset(ada.send_dataset(records(seed=3), "ada's"))
    own_labels = bob.RemoteTensor(torch.zeros(30, dtype=torch.int64))
    joined = bob.RemoteDataset(inputs=[data.inputs[0].to(torch.float64)], labels=own_labels)
    learner = bob.RemoteLearner(store(bob).ref, parts := data.federate(2), **QUIET)

    assert learner.fit(1)
    assert learner.test().value > 0
    for each in (data, parts, joined):
        for attempt in (bob.fetch_dataset, learner.predict):
            with pytest.raises(fedq.NotAllowed, match="only its submitter, ada, or an admin"):
                attempt(each)
    with pytest.raises(fedq.NotAllowed):
        bob.delete_dataset(data)
    assert len(ops.fetch_dataset(joined)) == len(ada.fetch_dataset(parts)) == 30

    ada.delete_dataset(data)

    left = {each.identifier for each in bob.get_available_datasets()}
    assert not left & {data.identifier, parts.identifier, joined.identifier}


def test_a_strangers_test_set_does_not_attach_itself_to_a_dataset(ada, bob, store):
    data = ada.RemoteDataset(records())
    bob.send_dataset(records(5, seed=1), "decoy", train_dataset=data.identifier)

    score = ada.RemoteLearner(store(ada).ref, data, **QUIET).test()

    assert score.history[0]["examples"] == 30


def test_only_its_submitter_or_an_administrator_reaches_a_model_or_run(ada, bob, ops, store):
    ref, data = store(ada).ref, ada.RemoteDataset(records())
    learner = ada.RemoteLearner(ref, data, **QUIET)
    learner.fit(100_000, wait=False)
    run = learner.run.identifier
    as_bob = fedq.Run(bob._service, learner.run._info)

    for attempt in (
        lambda: bob.attach(run),
        lambda: bob.get_metric(run),
        lambda: bob.fetch_model_weights(zoo.mlp(), ref),
        lambda: bob.RemoteLearner(ref, data, **QUIET),
        lambda: bob.delete_module(ref),
        lambda: as_bob.export("never written"),
        *(as_bob.stop, as_bob.resume, as_bob.delete),
    ):
        with pytest.raises(fedq.NotAllowed, match="bob may not"):
            attempt()

    assert run not in [each.identifier for each in bob.get_runs()]
    assert (ops.attach(run).owner, learner.run.state) == ("ada", "running")
    ops.attach(run).stop()
    assert learner.run.state == "stopped"


def test_not_even_an_administrator_loads_anothers_pickle_unasked(ada, ops):
    ref, data = ada.send_model(zoo.mlp(), "pickled"), ops.RemoteDataset(records())

    with pytest.raises(fedq.NotAllowed, match="would run code that ada chose"):
        ops.RemoteLearner(ref, data, **QUIET)

    learner = ops.RemoteLearner(ref, data, trusted=True, **QUIET)
    learner.fit(1)
    ada.fetch_model_weights(hers := zoo.mlp(), ref)
    assert_same_bits(weights(hers), weights(learner.get_model()))


async def test_a_call_that_names_no_user_is_refused(cluster):
    async with await aio_pika.connect(cluster.url("ada")) as connection:
        channel, answers = await connection.channel(), asyncio.Queue()
        replies = await channel.get_queue("amq.rabbitmq.reply-to", ensure=False)
        await replies.consume(answers.put, no_ack=True)
        exchange = await channel.get_exchange("service", ensure=False)

        await exchange.publish(aio_pika.Message(encode(Hello()), reply_to=replies.name), "")

        assert decode((await answers.get()).body, Refusal).error == "NotAllowed"


def test_a_wrong_password_is_refused_at_once_and_not_repeated(cluster):
    with pytest.raises(fedq.NotAllowed, match="refused the user name or password") as refused:
        fedq.connect(cluster.url("ada").replace("loopback", "mars"), timeout=1000)

    assert "mars" not in str(refused.value)


def test_a_long_run_does_not_starve_a_short_one(ada, bob, store):
    """The long one's only round has 400 tasks, all ready before the short one has any."""
    many = ada.RemoteDataset(records(400)).federate(400)
    long = ada.RemoteLearner(store(ada).ref, many, round={"clients_per_task": 1}, **QUIET)
    short = bob.RemoteLearner(store(bob).ref, bob.RemoteDataset(records()), **QUIET)
    long.fit(1, wait=False)

    assert len(short.fit(3)) == 3

    assert (long.run.state, long.run.history) == ("running", [])
    long.run.stop()


def test_fit_rides_out_a_restart_and_a_later_process_attaches(cluster, ada, bob, store):
    data = ada.RemoteDataset(records()).federate(2)
    learner = ada.RemoteLearner(store(ada, "noisy").ref, data, strategy=fedq.FedAdam(), **QUIET)
    unbroken = learner.fit(30)
    expected = weights(learner.get_model())
    with cluster.connect("bob") as earlier:
        left = earlier.RemoteLearner(store(bob).ref, data.identifier, **QUIET)
        left.fit(30, wait=False)

    def restart(record):
        if record["round"] == 1:
            cluster.coordinator.kill()
            with pytest.raises(fedq.Unreachable, match="is `fedq coordinator` running"):
                fedq.connect(cluster.url("bob"), timeout=1.5)
            cluster.start_coordinator()

    history = learner.fit(30, timeout=120, poll_delay=0.02, callbacks=[restart])

    assert cluster.coordinator.events("service ready")[0]["runs"] == 2
    assert [each["train_loss"] for each in history] == [each["train_loss"] for each in unbroken]
    assert_same_bits(weights(learner.get_model()), expected)
    assert len(bob.attach(left.run.identifier).wait()) == 30


def test_callers_and_the_service_find_each_other_again_after_a_cut(cluster, ada, store):
    learner = ada.RemoteLearner(store(ada).ref, ada.RemoteDataset(records()), **QUIET)
    unbroken = learner.fit(2)
    learner.fit(1)

    cluster.cut_connections()
    wait_for(lambda: cluster.coordinator.events("broker lost; reconnecting"))

    assert learner.fit(1, resume=True)[0]["train_loss"] == unbroken[1]["train_loss"]


def test_a_frozen_service_raises_a_timeout(cluster, ada, store):
    learner = ada.RemoteLearner(store(ada).ref, ada.RemoteDataset(records()), **QUIET)
    learner.fit(100_000, wait=False)
    wait_for(lambda: learner.run.history)

    cluster.coordinator.signal(signal.SIGSTOP)
    try:
        with pytest.raises(fedq.TimedOut):
            learner.run.wait(timeout=0.5)
    finally:
        cluster.coordinator.signal(signal.SIGCONT)
        learner.run.stop()


def test_the_notebook_trains_its_own_class_on_remote_workers(cluster, monkeypatch):
    notebook = nbformat.read(TESTS.parent / "examples/notebook/digits.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert sum(len(cell.source.splitlines()) for cell in code) < 25
    notebook.cells.append(nbformat.v4.new_code_cell("history[-1]['test_accuracy']"))
    monkeypatch.setenv("FEDQ_BROKER", cluster.url("ada"))
    monkeypatch.delenv("MPLBACKEND", raising=False)

    def models_built():
        return [each["form"] for w in cluster.workers[:2] for each in w.events("model built")]

    before = len(models_built())
    nbclient.execute(notebook, timeout=250)

    assert float(notebook.cells[-1].outputs[0].data["text/plain"]) > 0.9
    assert any("image/png" in output.get("data", {}) for output in code[-1].outputs)
    assert len(models_built()) > before
    assert set(models_built()) == {"graph"}
