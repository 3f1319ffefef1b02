"""RemoteLearner, embedded and against a coordinator process, RabbitMQ and worker processes."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import fedq
from support import oracle, pets, zoo
from support.learning import (
    IN_ORDER,
    QUIET,
    assert_same_bits,
    records,
    trained_plainly,
    weights,
)

assert_close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            fedq.SGD(0.1, 0.9, nesterov=True),
            partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
        ),
        (None, torch.optim.Adam),
        (fedq.AdamW(0.01, amsgrad=True), partial(torch.optim.AdamW, lr=0.01, amsgrad=True)),
    ],
    ids=["sgd", "default", "adamw"],
)
def test_an_unfederated_dataset_trains_as_plain_pytorch_does(fed, store, ours, theirs):
    module, ref = store(fed)
    learner = fed.RemoteLearner(ref, fed.RemoteDataset(records()), optimizer=ours, **IN_ORDER)
    expected, losses, _ = trained_plainly(module, records(), theirs, epochs=3)

    history = learner.fit(3)

    assert_close(weights(learner.get_model()), weights(expected))
    assert [each["train_loss"] for each in history] == pytest.approx(losses, rel=1e-5)
    assert [(m.epoch, m.batch, m.nb_batches, m.nb_epochs) for m in learner.log] == [
        (epoch, 3, 4, 3) for epoch in range(3)
    ]
    assert fed.get_metric(learner.run) == learner.log[-1]
    assert (learner.log[-1].value, learner.log[-1].uncertainty) == (history[-1]["train_loss"], 0)


def test_a_federated_dataset_trains_as_federated_averaging_does(fed, store):
    (module, ref), data = store(fed), records(3)
    clients = [(x[None].numpy(), y[None].numpy()) for x, y in data]
    expected, seen = copy.deepcopy(module), []
    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.5)
    oracle.fed_avg(expected, clients, rounds=2, optimizer=sgd, epochs=2)
    learner = fed.RemoteLearner(
        ref,
        fed.RemoteDataset(data).federate(3),
        optimizer=fedq.SGD(0.1, momentum=0.5),
        train={"epochs": 2},
        **QUIET,
    )

    history = learner.fit(4, callbacks=[seen.append])

    assert_close(weights(learner.get_model()), weights(expected))
    assert seen == history
    assert [each["clients"] for each in history] == [["0", "1", "2"]] * 2
    with pytest.raises(fedq.InvalidInput, match="multiple of the 2 epochs"):
        learner.fit(3, resume=True)


@pytest.mark.parametrize(
    ("clients", "settings"),
    [
        (1, {"optimizer": fedq.SGD(0.1, momentum=0.9, weight_decay=0.01)}),
        (1, {"optimizer": fedq.Adam(0.01)}),
        (3, {"strategy": fedq.FedAdam(), "round": {"fraction": 0.7}, "seed": 5}),
    ],
    ids=["sgd", "adam", "federated"],
)
def test_fit_2_then_3_more_equals_fit_5(fed, store, clients, settings):
    data = fed.RemoteDataset(records()).federate(clients)
    learner = fed.RemoteLearner(store(fed, "noisy").ref, data, **settings, **QUIET)
    whole = learner.fit(5)
    expected, first_run = weights(learner.get_model()), learner.run

    parts = learner.fit(2)
    halfway = weights(learner.get_model())
    parts += learner.fit(3, resume=True)

    assert_same_bits(weights(learner.get_model()), expected)
    assert not halfway["0.weight"].equal(expected["0.weight"])
    for key in ("round", "clients", "train_loss"):
        assert [each[key] for each in parts] == [each[key] for each in whole]
    assert {len(each["clients"]) for each in whole} == {min(clients, 2)}
    assert first_run.history == whole
    with pytest.raises(fedq.NotFound, match="fitted anew"):
        fed.fetch_model_weights(zoo.noisy(), first_run)


def test_a_resumed_fit_restores_its_settings_and_takes_new_arguments(fed, store):
    (module, ref), data = store(fed), fed.RemoteDataset(records())
    fed.RemoteLearner(ref, data, optimizer=fedq.SGD(9), **IN_ORDER).fit(1, lr=0.1)
    sgd = partial(torch.optim.SGD, lr=0.1)
    expected, *_ = trained_plainly(module, records(), sgd, epochs=2)
    expected, *_ = trained_plainly(expected, records(), partial(sgd, lr=0.2), epochs=1, size=11)

    later = fed.RemoteLearner(ref, data.identifier, **IN_ORDER)
    later.fit(1, resume=True)
    later.fit(1, batch_size=11, lr=0.2, resume=True)

    assert_close(weights(later.get_model()), weights(expected))
    with pytest.raises(fedq.InvalidInput, match=r"optimizer\.name was 'sgd', and is now 'adam'"):
        fed.RemoteLearner(ref, data, optimizer=fedq.Adam(), **IN_ORDER).fit(1, resume=True)


def test_a_resumed_fit_may_set_a_deadline_and_take_it_away_again(fed, store):
    (_, ref), data = store(fed), fed.RemoteDataset(records())
    fed.RemoteLearner(ref, data, **IN_ORDER).fit(1)

    with pytest.raises(fedq.RunFailed, match="deadline"):
        fed.RemoteLearner(ref, data, round={"deadline": 1e-6}, **IN_ORDER).fit(1, resume=True)

    assert fed.RemoteLearner(ref, data, **IN_ORDER).fit(1, resume=True)


@pytest.mark.parametrize(
    ("intervals", "steps"),
    [
        ({"per_n_steps_checkpoint": 5}, [5, 10, 12]),
        ({"per_n_epochs_checkpoint": 2}, [8, 12]),
        ({"per_n_steps_checkpoint": 6, "per_n_epochs_checkpoint": 2}, [6, 8, 12]),
    ],
)
def test_checkpoints_follow_every_nth_step_or_epoch_and_the_last(fed, store, intervals, steps):
    module, ref = store(fed)
    learner = fed.RemoteLearner(ref, fed.RemoteDataset(records()), **IN_ORDER)
    _, losses, after_step = trained_plainly(module, records(), torch.optim.Adam, epochs=3)

    learner.fit(3, **intervals)

    kept = [weights(learner.get_model(each)) for each in learner.run.checkpoints]
    assert_close(kept, [after_step[step - 1] for step in steps])
    if "per_n_epochs_checkpoint" in intervals:  # Then no round straddles two epochs.
        assert learner.log[-1].value == pytest.approx(losses[-1], rel=1e-5)
    with pytest.raises(fedq.NotFound, match="no checkpoint of round 99"):
        learner.get_model(99)


def test_a_learner_in_bf16_predicts_in_it_and_refuses_privacy(embedded):
    model = zoo.mlp()
    data, x = embedded.RemoteDataset(records()), records().tensors[0]
    learner = embedded.RemoteLearner(model, data, **QUIET, train={"precision": "bf16"})
    with pytest.raises(fedq.InvalidInput, match=r"remove train\.precision"):
        learner.fit(1, eps=3.0)
    learner.fit(1)
    learner.get_model()

    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert learner.predict(x, batch_size=30).equal(model(x).float())


def test_test_and_predict_use_every_given_record_in_eval_mode(fed, store):
    _, ref = store(fed, "noisy")
    train, held_out = fed.RemoteDataset(records()), records(21, seed=7)
    learner = fed.RemoteLearner(ref, train, **QUIET)
    learner.fit(2)
    fed.fetch_model_weights(model := zoo.noisy().eval(), ref)
    x, y = held_out.tensors
    with torch.no_grad():
        outputs, seen = model(x), model(records().tensors[0])
    loss = nn.functional.cross_entropy

    assert learner.test().value == pytest.approx(loss(seen, records().tensors[1]).item())
    assert learner.test(held_out, batch_size=4).value == pytest.approx(loss(outputs, y).item())
    remote = fed.RemoteDataset(held_out, train_dataset=train)
    accuracy = learner.test(metric="accuracy")
    assert float(accuracy) == (outputs.argmax(1) == y).sum().item() / 21
    assert (accuracy.name, accuracy.state) == ("accuracy", "finished")
    for inputs in (x, held_out, remote.federate(2)):
        assert_close(learner.predict(inputs), outputs)
    with pytest.raises(fedq.InvalidInput, match="did you mean 'accuracy'"):
        learner.test(metric="acuracy")


def test_held_out_data_is_scored_each_round_and_can_stop_a_fit_early(fed, store):
    train = fed.RemoteDataset(records())
    fed.send_dataset(records(9, seed=1), "held out", train_dataset=train)
    learner = fed.RemoteLearner(
        store(fed).ref,
        train.federate(2, {"name": "dirichlet", "alpha": 5}),
        validation_dataset=fed.RemoteDataset(records(9, seed=2)),
        early_stopping={"patience": 2, "min_delta": 9},
        strategy={"name": "fed_prox", "mu": 0.1},
        **QUIET,
    )

    history = learner.fit(50)

    assert len(history) == 3
    assert history[-1]["test_loss"] == learner.test().value != history[-1]["validation_loss"]
    with pytest.raises(fedq.InvalidInput, match="stopped early"):
        learner.fit(1, resume=True)


def test_a_script_for_bastionlab_runs_with_a_class_of_its_own(fed):
    class ServiceClient(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc1 = nn.Linear(1, 1)

        def forward(self, x):
            return self.fc1(x)

    client, model = fed.client.torch, ServiceClient()
    x = torch.tensor([[0.0], [1.0], [0.5], [0.2]])
    remote = client.RemoteDataset(fedq.TensorDataset([x], 2 * x), name="line", privacy_limit=-1.0)
    ref, before = (
        client.send_model(model, name="ServiceClient"),
        (model(x) - 2 * x).square().mean().item(),
    )
    learner = client.RemoteLearner(
        ref, remote, "l2", 2, fedq.SGD(lr=0.3), device="cpu", expand=True, progress=False
    )
    assert learner.test().value == pytest.approx(before)
    with pytest.raises(fedq.NotFound, match="has not been fitted"):
        learner.fit(1, resume=True)

    learner.fit(nb_epochs=2, eps=None, metric_eps=-1.0, poll_delay=0.05)

    trained = learner.get_model()
    assert type(trained).__name__ == "ServiceClient"
    assert learner.test(remote).value == pytest.approx((trained(x) - 2 * x).square().mean().item())
    assert learner.log[-1].value < before
    with pytest.raises(fedq.InvalidInput, match="accuracy does not suit"):
        learner.test(metric="accuracy")


def test_a_private_sites_dataset_is_listed_and_trained_on_by_name(fed, store, north):
    (offer,) = [each for each in fed.get_available_datasets() if each.name == "pets"]
    data, (module, ref) = fed.RemoteDataset("pets"), store(fed)
    own = torch.utils.data.TensorDataset(*map(torch.tensor, north.train))
    expected, *_ = trained_plainly(module, own, torch.optim.Adam, epochs=2)
    learner = fed.RemoteLearner(ref, data, **IN_ORDER)

    learner.fit(1)
    learner.fit(1, resume=True)  # With the optimizer's state from the site's own store.

    assert (offer.meta, data.sites, data.nb_samples) == ({"sites": ["north"]}, ["north"], 24)
    assert_close(weights(learner.get_model()), weights(expected))
    x, y = map(torch.tensor, north.test)
    assert learner.test(metric="accuracy").value == (expected(x).argmax(1) == y).sum().item() / 12
    ((kept_as,),) = learner.predict_at_sites().values()
    assert len((north.state / kept_as).read_text().splitlines()) == 1 + 12
    for forbidden in (fed.fetch_dataset, fed.delete_dataset):
        with pytest.raises(fedq.NotAllowed, match="stays at its sites"):
            forbidden(offer)
    with pytest.raises(fedq.InvalidInput, match="did you mean 'north'"):
        fed.RemoteLearner(ref, fed.RemoteDataset("pets", sites=["nroth"]), **QUIET)


def test_a_failure_carries_the_workers_message(fed, store):
    x, y = records().tensors
    data = fed.RemoteDataset(fedq.TensorDataset([x], y + 5))
    learner = fed.RemoteLearner(store(fed).ref, data, **QUIET)

    with pytest.raises(fedq.RunFailed, match="out of range: the model has 3 outputs"):
        learner.fit(1)

    assert learner.run.state == "failed"
    with pytest.raises(fedq.RunFailed, match="out of range"):
        fed.get_metric(learner.run.identifier)
    with pytest.raises(fedq.NotFound):
        fed.get_metric("no such run")


def test_a_running_fit_can_be_read_and_stopped_but_not_disturbed(fed, store):
    data, ref = fed.RemoteDataset(records()), store(fed).ref
    learner = fed.RemoteLearner(ref, data.federate(2), **QUIET)

    def meddle(record):
        if record["round"] == 1:
            for attempt in (
                partial(fed.delete_dataset, data),
                partial(fed.delete_module, ref),
                partial(learner.fit, 1),
                learner.run.delete,
            ):
                with pytest.raises(fedq.InUse):
                    attempt()
            assert learner.get_model()
            assert learner.test().value > 0
            fed.attach(learner.run.identifier).stop()

    with pytest.raises(fedq.RunStopped):
        learner.fit(100_000, callbacks=[meddle])

    done = len(learner.run.history)
    assert [each["round"] for each in learner.fit(1, resume=True)] == [done + 1]


@pytest.mark.parametrize(
    ("settings", "fit", "message"),
    [
        ({"loss": "cross-entropy"}, {}, "did you mean 'cross_entropy'"),
        ({"optimizer": fedq.SGD(-1)}, {}, r"optimizer\.lr: should be greater"),
        ({"optimizer": torch.optim.SGD}, {}, r"must be a fedq\.SGD"),
        ({"round": {"fracton": 1}}, {}, "did you mean 'fraction'"),
        ({"round": {"min_clients": 3}}, {}, "samples only 2"),
        ({"train": {"loss": "l2"}}, {}, "argument of its own"),
        ({"strategy": "fedprox"}, {}, "did you mean 'fed_prox'"),
        ({"device": "tpu"}, {}, "unknown device"),
        ({}, {"nb_epochs": 0}, "epochs: should be greater than 0"),
        ({}, {"batch_size": 0}, "batch_size: should be greater than 0"),
        ({}, {"lr": float("inf")}, "lr: .* finite"),
        ({}, {"timeout": 0}, "must be above 0"),
        ({}, {"per_n_steps_checkpoint": 3}, "merged only every 2"),
    ],
)
def test_bad_arguments_are_named(embedded, store, settings, fit, message):
    data = embedded.RemoteDataset(records()).federate(2)

    with pytest.raises(fedq.InvalidInput, match=message):
        embedded.RemoteLearner(store(embedded).ref, data, **QUIET | settings).fit(
            **{"nb_epochs": 1} | fit
        )


def test_uploads_that_number_a_class_differently_are_refused(embedded, tmp_path):
    whole, lacking = (pets.folder_of(tmp_path, names) for names in ("ant bee cow", "ant cow"))
    train, test = embedded.RemoteDataset(whole).federate(2), embedded.RemoteDataset(lacking)
    refused = partial(pytest.raises, fedq.InvalidInput, match="one class is . in .* but . in")

    with refused():
        embedded.RemoteLearner(pets.model(), train, validation_dataset=test, **QUIET).fit(1)
    learner = embedded.RemoteLearner(pets.model(), train, **QUIET)
    learner.fit(1)
    learner.test(whole)
    for data in (test, lacking):
        with refused():
            learner.test(data)
