"""Private fits and tests, and the ledger of an upload. Opacus's accountant is the oracle."""

import numpy as np
import pytest
import torch
from opacus.accountants import PRVAccountant, RDPAccountant
from torch import nn

import fedq
from fedq_coordinator.state import privacy_cost
from fedq_coordinator.state.plan import Past, Plan
from fedq_protos.privacy import PrivacySettings
from fedq_protos.shards import Shard, Uploaded
from support import zoo
from support.cluster import wait_for
from support.learning import QUIET, records, weights
from support.sites import CLASSES

ROWS, DELTA = 40, 1 / 400
NOISE = {"noise_multiplier": 2.0}
STEPS_PER_EPOCH, RATE = 5, 8 / ROWS


def epsilon_of(steps, rate=RATE):
    accountant = PRVAccountant()
    accountant.history = [(2.0, rate, steps)]
    return pytest.approx(accountant.get_epsilon(DELTA), rel=1e-6)


def limited(fed, limit):
    return fed.RemoteDataset(records(ROWS), privacy_limit=limit)


def test_eps_is_that_of_one_fit_and_resumed_fits_add_up(fed, store):
    data = limited(fed, 10)
    learner = fed.RemoteLearner(store(fed).ref, data, **QUIET)

    first = learner.fit(2, eps=1.0)
    (second,) = learner.fit(1, eps=1.0, resume=True)

    assert first[0]["epsilon"] < first[1]["epsilon"] == pytest.approx(1, abs=0.005)
    assert 1.3 < second["epsilon"] < 2
    assert "train_loss" not in second
    budget = fed.get_budget(data)
    assert budget["spent"] == pytest.approx(second["epsilon"])
    assert (budget["reserved"], budget["left"]) == (0, 10 - budget["spent"])
    with pytest.raises(fedq.InvalidInput, match="private for each record, and a resumed fit"):
        learner.fit(1, resume=True)


def test_a_limit_holds_over_runs_and_over_all_that_is_made_from_the_upload(fed, store):
    data = limited(fed, epsilon_of(3 * STEPS_PER_EPOCH).expected)
    rebuilt = fed.RemoteDataset(inputs=[data.inputs[0].to(torch.float64)], labels=data.labels)
    learners = [
        fed.RemoteLearner(store(fed).ref, d, **QUIET, privacy=NOISE) for d in (data, rebuilt)
    ]
    learners[0].fit(2)
    before = weights(learners[0].get_model())

    with pytest.raises(fedq.OverBudget, match=r"epsilon [\d.]+ spent, [\d.]+ left"):
        learners[1].fit(2)

    torch.testing.assert_close(weights(learners[0].get_model()), before)
    assert rebuilt.privacy_limit == data.privacy_limit
    assert fed.get_budget(rebuilt)["spent"] == epsilon_of(2 * STEPS_PER_EPOCH)


def test_under_a_limit_nothing_exact_leaves(fed, store):
    data, free = limited(fed, 5), fed.RemoteDataset(records())
    rebuilt = fed.RemoteDataset(inputs=data.inputs, labels=data.labels, privacy_limit=-1)
    learner = fed.RemoteLearner(store(fed).ref, data.federate(2), **QUIET)
    scored = fed.RemoteLearner(store(fed).ref, free, validation_dataset=data, **QUIET)
    by_client = fed.RemoteLearner(store(fed).ref, data, **QUIET, privacy={"unit": "client"})

    for reason, attempt in [
        ("training must be private", lambda: learner.fit(1)),
        ("training must be private", lambda: by_client.fit(1, eps=1)),
        ("scores must be noised", lambda: learner.test()),
        ("scores must be noised", lambda: learner.test(rebuilt, metric_eps=-1)),
        ("scores must be noised", lambda: scored.fit(1)),
        ("nobody may predict on it", lambda: learner.predict(data)),
        ("nobody may fetch it", lambda: fed.fetch_dataset(data)),
        ("nobody may fetch it", lambda: fed.fetch_dataset(rebuilt)),
        ("only be divided iid", lambda: data.federate(2, "dirichlet")),
    ]:
        with pytest.raises(fedq.NotAllowed, match=f"{reason}.* 5 left of 5"):
            attempt()
    with pytest.raises(fedq.NotAllowed, match="a limit is set once"):
        fed.RemoteDataset(inputs=data.inputs, labels=data.labels, privacy_limit=50)


def test_a_limit_on_joined_tensors_binds_the_tensors(fed):
    x, y = map(fed.RemoteTensor, records().tensors)
    earlier = fed.RemoteDataset(inputs=[x], labels=y)
    fed.RemoteDataset(inputs=[x], labels=y, privacy_limit=2, privacy_delta=1e-5)

    assert fed.RemoteDataset(earlier.identifier).privacy_limit == 2
    for other in (earlier, fed.RemoteDataset(inputs=[x], labels=y)):
        with pytest.raises(fedq.NotAllowed, match=r"2 left of 2 \(delta 1e-05\)"):
            fed.fetch_dataset(other)


def test_noised_metrics_come_with_their_uncertainty_and_are_charged(fed, store):
    data, same = fed.RemoteDataset(records(400), privacy_limit=20), fed.RemoteDataset(records(400))
    learner = fed.RemoteLearner(store(fed).ref, data, **QUIET | {"max_batch_size": 200})
    learner.fit(1, eps=1, metric_eps=1)
    after_fit = fed.get_budget(data)["spent"]

    noised, exact = (
        learner.test(data, metric="accuracy", metric_eps=2),
        learner.test(same, metric="accuracy"),
    )

    assert fed.get_metric(learner.run).uncertainty > 0 == exact.uncertainty
    assert 0 < abs(noised.value - exact.value) < 3 * noised.uncertainty < 0.1
    assert 1 < after_fit < 2 < fed.get_budget(data)["spent"] < after_fit + 2


def test_a_stopped_run_pays_only_for_its_rounds_and_reserves_again_to_go_on(fed, store):
    data = limited(fed, 30)
    learner = fed.RemoteLearner(store(fed).ref, data, **QUIET, privacy=NOISE)
    learner.fit(400, wait=False)
    reserved = fed.get_budget(data)["reserved"]
    wait_for(lambda: learner.run.history)
    with pytest.raises(fedq.OverBudget, match="more reserved"):
        fed.RemoteLearner(store(fed, "log_probabilities").ref, data, **QUIET, privacy=NOISE).fit(
            400
        )

    learner.run.stop()

    budget = fed.get_budget(data)
    assert budget["spent"] == epsilon_of(len(learner.run.history) * STEPS_PER_EPOCH)
    assert budget["reserved"] == 0
    learner.run.resume()
    budget = fed.get_budget(data)
    learner.run.stop()
    assert budget["spent"] + budget["reserved"] == pytest.approx(reserved)


def test_a_score_that_is_still_due_is_in_the_noise_and_in_the_bill(embedded, store):
    learner = embedded.RemoteLearner(store(embedded).ref, limited(embedded, None), **QUIET)
    plan = learner._launcher.start.plan
    shard = Shard(source=Uploaded(blob=learner._launcher.start.head.weights), rows=ROWS)
    privacy = PrivacySettings(**NOISE, metric_epsilon=1, accountant="rdp")
    job = plan.job.model_copy(update={"rounds": 4, "privacy": privacy})
    plan = plan.model_copy(
        update={"job": job, "clients": {"0": shard}, "held_out": {"test": [shard]}}
    )

    bill = privacy_cost.cost_of(privacy_cost.calibrated(plan, Past(round=3), unscored=1))

    metrics = [each for each in bill if each.rate == 1]
    # The loss and accuracy of rounds 3 and 4, and the training loss of round 4.
    assert sum(each.steps for each in metrics if each.split == "test") == 4
    accountant = RDPAccountant()
    accountant.history = [(metrics[0].noise, 1, 5)]
    assert accountant.get_epsilon(DELTA) == pytest.approx(1, abs=0.005)


@pytest.mark.slow
def test_a_round_that_is_scored_only_after_a_resume_is_paid_for_at_the_new_noise(embedded, store):
    held_out = limited(embedded, 3)
    learner = embedded.RemoteLearner(
        store(embedded).ref,
        limited(embedded, None),
        **QUIET,
        validation_dataset=held_out,
        privacy=NOISE | {"accountant": "rdp"},
    )
    learner.fit(400, metric_eps=0.1, wait=False)

    def stops_before_a_score():
        learner.run.stop()
        if (history := learner.run.history) and "validation_loss" not in history[-1]:
            return True
        learner.run.resume()
        wait_for(lambda: len(learner.run.history) > len(history))
        return False

    wait_for(stops_before_a_score)
    learner.fit(1, metric_eps=2, resume=True)

    *_, late, last = (each["validation_accuracy_uncertainty"] for each in learner.run.history)
    assert late == last
    accountant = PRVAccountant()
    accountant.history = [(last / 2 * ROWS, 1, 4)]  # A loss and an accuracy, twice.
    with np.errstate(divide="ignore"):
        released = accountant.get_epsilon(DELTA)
    assert released * 0.999 < embedded.get_budget(held_out)["spent"] < 2.1


def test_each_round_that_its_updates_made_fail_is_paid_for(embedded, store):
    data = limited(embedded, epsilon_of(2 * STEPS_PER_EPOCH).expected)
    overflowing = QUIET | {"privacy": NOISE, "optimizer": fedq.SGD(1e38), "max_grad_norm": 1e3}
    learner = embedded.RemoteLearner(store(embedded).ref, data, **overflowing)

    with pytest.raises(fedq.RunFailed, match="round 1 failed"):
        learner.fit(1)
    assert embedded.get_budget(data)["spent"] == epsilon_of(STEPS_PER_EPOCH)
    learner.run.resume()
    with pytest.raises(fedq.RunFailed, match="round 1 failed"):
        learner.run.wait()

    with pytest.raises(fedq.OverBudget):
        learner.run.resume()


def test_a_run_that_trained_nothing_costs_nothing(embedded, store):
    data = limited(embedded, 10)
    learner = embedded.RemoteLearner(
        store(embedded).ref, data, **QUIET, privacy=NOISE, device="gpu"
    )

    with pytest.raises(fedq.RunFailed):
        learner.fit(1)

    assert embedded.get_budget(data)["left"] == 10


def test_a_tests_metric_eps_holds_at_the_datasets_own_delta(embedded, store):
    data = embedded.RemoteDataset(records(ROWS), privacy_limit=1, privacy_delta=1e-7)

    embedded.RemoteLearner(store(embedded).ref, data, **QUIET).test(metric_eps=1, timeout=None)

    assert embedded.get_budget(data)["spent"] == pytest.approx(1, abs=0.005)


def test_a_private_fit_gives_no_exact_scores_of_its_training_records(embedded, store):
    data = limited(embedded, None)
    learner = embedded.RemoteLearner(
        store(embedded).ref, data.federate(2), **QUIET, validation_dataset=data, privacy=NOISE
    )

    with pytest.raises(fedq.InvalidInput, match="validation data holds the training records"):
        learner.fit(1)


def test_a_run_that_the_catalog_could_not_read_back_is_refused_and_reserves_nothing(
    embedded, store, monkeypatch
):
    data, nested = limited(embedded, 10), {}
    for _ in range(210):
        nested = {"deeper": nested}
    learner = embedded.RemoteLearner(store(embedded).ref, data, **QUIET, privacy=NOISE)
    monkeypatch.setattr(type(learner._launcher), "_settings", lambda _: nested)

    with pytest.raises(fedq.InvalidInput, match="the run cannot be stored"):
        learner.fit(1)

    assert embedded.get_budget(data)["left"] == 10


@pytest.mark.slow
def test_a_damaged_ledger_stops_only_its_own_dataset_and_forgets_nothing(tmp_path):
    with fedq.connect(state=tmp_path, device="cpu") as fed:
        data = limited(fed, 30)
        learner = fed.RemoteLearner(zoo.mlp(), data, **QUIET, privacy=NOISE, form="graph")
        learner.fit(400, wait=False)
        wait_for(lambda: learner.run.history)
        (entry,) = tmp_path.glob("library/*/privacy/ledger/0*.json")
        backup = entry.read_bytes()
        entry.write_text("damaged")
        learner.run.stop()
        rounds = len(learner.run.history)

    with fedq.connect(state=tmp_path, device="cpu") as fed:
        with pytest.raises(fedq.InvalidInput, match="ledger is missing or damaged"):
            fed.get_budget(data)
        entry.write_bytes(backup)

    with fedq.connect(state=tmp_path, device="cpu") as fed:
        budget = fed.get_budget(data)
    assert (budget["spent"], budget["reserved"]) == (epsilon_of(rounds * STEPS_PER_EPOCH), 0)


@pytest.mark.slow
def test_a_restart_neither_forgets_a_charge_nor_doubles_it(cluster, ada, store):
    data = limited(ada, 10)
    learner = ada.RemoteLearner(store(ada).ref, data, **QUIET, privacy=NOISE)
    learner.fit(1)
    learner.fit(7, resume=True, wait=False)

    cluster.coordinator.kill()
    cluster.start_coordinator()
    history = learner.run.wait(120)

    assert (
        history[-1]["epsilon"] == ada.get_budget(data)["spent"] == epsilon_of(8 * STEPS_PER_EPOCH)
    )
    shown = cluster.fleet.start("budget", FEDQ_BROKER=cluster.url("bob"))
    wait_for(shown.has_ended)
    assert f"({data.identifier}): epsilon {history[-1]['epsilon']:.3g} spent" in shown.stdout


def test_the_service_takes_no_noise_or_columns_on_a_strangers_word(cluster, ada, store):
    data = limited(ada, 10)
    with cluster.connect("bob") as bob:
        theirs = bob.RemoteDataset(data.identifier)
        with pytest.raises(fedq.NotAllowed):
            theirs.labels.to(torch.float16)
        learner = bob.RemoteLearner(zoo.mlp(), theirs, **QUIET, privacy=NOISE)
        start = learner._launcher.start
        forged = {"delta": 0.5, "accountant": "rdp", "rounds": None, "noise": {"0": 1e-6}}
        forged |= {"central_noise": None, "scores": None}
        start.plan = Plan.model_validate(start.plan.model_dump() | {"privacy": forged})

        (record,) = learner.fit(1)

    assert record["epsilon"] == ada.get_budget(data)["spent"] == epsilon_of(STEPS_PER_EPOCH)


@pytest.mark.parametrize("stray", [70, 0.5])
def test_under_a_limit_a_label_that_does_not_fit_fails_nothing(embedded, store, stray):
    x, y = records(ROWS).tensors
    flawed = torch.utils.data.TensorDataset(x, y.float().index_fill(0, torch.tensor(3), stray))
    open_, kept = (embedded.RemoteDataset(flawed, privacy_limit=limit) for limit in (None, 5))

    def fit(data):
        return embedded.RemoteLearner(store(embedded).ref, data, **QUIET, privacy=NOISE).fit(1)

    with pytest.raises(fedq.RunFailed, match="label"):
        fit(open_)
    assert len(fit(kept)) == 1


def test_an_error_on_limited_data_stays_with_the_worker(embedded, store):
    x, y = records(ROWS).tensors
    other_inputs = [([row, row], label) for row, label in zip(x, y, strict=True)]
    data = embedded.RemoteDataset(other_inputs, privacy_limit=5)
    learner = embedded.RemoteLearner(store(embedded).ref, limited(embedded, None), **QUIET)

    with pytest.raises(fedq.RunFailed, match="only in the worker's log"):
        learner.test(data, metric_eps=1)

    assert embedded.get_budget(data)["left"] == 5


def test_a_private_site_is_trained_and_tested_privately(embedded, store):
    pets = embedded.RemoteDataset("pets", reading={"classes": CLASSES})
    learner = embedded.RemoteLearner(store(embedded).ref, pets, **QUIET, privacy=NOISE)

    (first,), (second,) = learner.fit(1), learner.fit(1, resume=True)

    assert 0 < first["epsilon"] < second["epsilon"]
    assert learner.test(metric_eps=1).uncertainty > 0 == learner.test().uncertainty


@pytest.mark.parametrize(
    ("learner", "fit", "message"),
    [
        ({}, {"max_grad_norm": 2}, "max_grad_norm can only be honoured in a fit with eps"),
        ({}, {"metric_eps": 2}, "metric_epsilon can only be honoured"),
        ({"metric_eps_per_batch": 0.1}, {}, "metric_epsilon_per_batch can only be honoured"),
        ({}, {"eps": 0}, "privacy.epsilon: should be greater than 0"),
        ({"privacy": {"detla": 1e-5}}, {"eps": 1}, "did you mean 'delta'"),
        ({"train": {"shuffle": False}}, {"eps": 1}, "drawn at random"),
    ],
)
def test_a_privacy_argument_is_never_ignored(embedded, store, learner, fit, message):
    made = embedded.RemoteLearner(store(embedded).ref, limited(embedded, None), **QUIET, **learner)

    with pytest.raises(fedq.InvalidInput, match=message):
        made.fit(1, **fit)


def test_batch_norm_is_refused_by_name_and_max_grad_norm_bounds_a_step(embedded, store):
    data = limited(embedded, None)
    with pytest.raises(fedq.InvalidInput, match=r"BatchNorm1d.*GroupNorm"):
        embedded.RemoteLearner(zoo.normed(), data, **QUIET, form="code").fit(1, eps=1)
    whole_batch = {"max_batch_size": ROWS, "privacy": {"noise_multiplier": 1e-6}}
    stored = store(embedded)
    learner = embedded.RemoteLearner(stored.ref, data, **QUIET | whole_batch, optimizer=fedq.SGD(1))

    learner.fit(1, max_grad_norm=1e-3)

    before, after = (
        nn.utils.parameters_to_vector(each.state_dict().values())
        for each in (stored.module, learner.get_model())
    )
    assert 0 < (after - before).norm() <= 1.001e-3
