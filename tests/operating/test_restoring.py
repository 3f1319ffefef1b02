"""A service put back from a backup. Opacus's accountant is the oracle."""

import shutil

import pytest
from opacus.accountants import RDPAccountant

import fedq
from fedq_common.privacy.ledger import Ledger
from support import zoo
from support.budgets import steps
from support.cluster import wait_for
from support.guarded import invoke
from support.learning import QUIET, records
from support.processes import TESTS

PRIVATE = QUIET | {"privacy": {"noise_multiplier": 2.0}, "form": "graph"}
ENDLESS = 30_000  # epochs, and so many steps that the ledger counts them by RDP
FIXTURE = TESTS / "fixtures" / "service-1"
ITS_UPLOAD = "9958cefb-7f34-422e-95c6-847a3abed496"


def epsilon_of(epochs):
    accountant = RDPAccountant()
    accountant.history = [(2.0, 8 / 40, 5 * epochs)]
    return accountant.get_epsilon(1 / 400)


def restore(state, newer, *options, status=0):
    return invoke("restore", "--state", state, "--ledgers", newer, *options, status=status)


def ledger_in(state, upload):
    return Ledger.in_folder(state / "library" / upload / "privacy", limit=None, delta=1e-5)


def entries_in(state):
    return {entry: entry.read_bytes() for entry in state.glob("library/*/privacy/ledger/*")}


@pytest.mark.slow
def test_all_that_may_have_left_since_the_backup_stays_spent(tmp_path):
    lost, backup = tmp_path / "lost", tmp_path / "backup"
    with fedq.connect(state=lost, device="cpu") as fed:
        roomy = fed.RemoteDataset(records(40), privacy_limit=10 * epsilon_of(ENDLESS))
        tight = fed.RemoteDataset(records(40, 1), privacy_limit=1.1 * epsilon_of(ENDLESS))
        (early := fed.RemoteLearner(zoo.mlp(), roomy, **PRIVATE)).fit(1)
        (going := fed.RemoteLearner(zoo.mlp(), tight, **PRIVATE)).fit(ENDLESS, wait=False)
        wait_for(lambda: going.run.history)
    shutil.copytree(lost, backup)
    with fedq.connect(state=lost, device="cpu") as fed:
        fed.RemoteLearner(early.model_ref, roomy.identifier, **PRIVATE).fit(2, resume=True)
        fed.RemoteLearner(zoo.mlp(), roomy.identifier, **PRIVATE).fit(ENDLESS, wait=False)
        late = fed.RemoteDataset(records(40, 2), privacy_limit=100)
        fed.RemoteLearner(zoo.mlp(), late, **PRIVATE).fit(1)

    assert f"{late.identifier} is not in the backup" in restore(backup, lost)

    assert "copy the backup again" in restore(backup, lost, status=2)
    with fedq.connect(state=backup, device="cpu") as fed:
        with pytest.raises(fedq.RunFailed, match="cannot afford the run"):
            fed.attach(going.run.identifier).wait(120)
        fed.RemoteLearner(early.model_ref, roomy.identifier, **PRIVATE).fit(2, resume=True)
        spent = [fed.get_budget(each.identifier)["spent"] for each in (roomy, tight)]
    assert spent == pytest.approx([epsilon_of(1 + 2 + 2 + ENDLESS), epsilon_of(ENDLESS)], rel=1e-6)


def test_folders_that_do_not_belong_together_are_refused_and_left_alone(tmp_path):
    state, newer = (shutil.copytree(FIXTURE, tmp_path / name) for name in ("state", "newer"))

    def refusal(state, newer):
        return restore(state, newer, status=2)

    assert "not a service's state folder" in refusal(tmp_path / "absent", newer)
    assert "has no library/" in refusal(state, tmp_path)
    assert "in another folder" in refusal(state, state)
    assert "no upload absent" in restore(state, newer, "--seal=absent", status=2)
    for folder, run in [(state, "ours"), (newer, "theirs")]:
        ledger_in(folder, ITS_UPLOAD).reserve(run, steps(1))
    before = entries_in(state)
    assert "copy the backup again" in refusal(state, newer)
    assert entries_in(state) == before


def test_a_service_without_ledgers_has_nothing_to_restore(tmp_path):
    (empty := tmp_path / "ledgers").mkdir()

    assert "nothing to do" in restore(shutil.copytree(FIXTURE, tmp_path / "state"), empty)


@pytest.fixture
def limited(tmp_path):
    """A backup and a newer copy, each with one entry in the ledger of a limited upload."""
    with fedq.connect(state=tmp_path / "newer", device="cpu") as fed:
        upload = fed.RemoteDataset(records(40), privacy_limit=100).identifier
    ledger_in(tmp_path / "newer", upload).charge("first", "a", steps(1))
    return shutil.copytree(tmp_path / "newer", tmp_path / "backup"), tmp_path / "newer", upload


@pytest.mark.parametrize(
    ("harm", "fault"),
    [
        (lambda entries: shutil.rmtree(entries.parent), "the newer copy lacks"),
        (lambda entries: (entries / "000000001.json").unlink(), "lacks 000000001.json"),
        (lambda entries: (entries / "000000002.json").touch(), "entry 2 of the privacy ledger"),
        (lambda entries: (entries / "limit.json").write_text("{"), "limit.json is damaged"),
    ],
)
def test_a_newer_copy_that_is_behind_or_damaged_is_refused(limited, harm, fault):
    backup, newer, upload = limited
    before = entries_in(backup)
    harm(newer / "library" / upload / "privacy" / "ledger")

    said = restore(backup, newer, status=2)

    assert f"{upload}: " in said
    assert fault in said
    assert entries_in(backup) == before


def test_an_upload_whose_ledger_is_lost_is_sealed_and_can_only_be_deleted(limited):
    backup, newer, upload = limited
    shutil.rmtree(newer / "library" / upload)

    assert "is sealed" in restore(backup, newer, "--seal", upload)

    with fedq.connect(state=backup, device="cpu") as fed:
        with pytest.raises(fedq.FedqError, match="sealed"):
            fed.RemoteLearner(zoo.mlp(), upload, **PRIVATE).fit(1)
        fed.delete_dataset(upload)
    assert not entries_in(backup)


def test_a_limit_that_was_set_after_the_backup_is_put_back(tmp_path):
    lost, backup = tmp_path / "lost", tmp_path / "backup"
    with fedq.connect(state=lost, device="cpu") as fed:
        upload = fed.RemoteDataset(records(40)).identifier
    shutil.copytree(lost, backup)
    with fedq.connect(state=lost, device="cpu") as fed:
        data = fed.RemoteDataset(upload)
        fed.RemoteDataset(inputs=data.inputs, labels=data.labels, privacy_limit=3)

    restore(backup, lost)

    with fedq.connect(state=backup, device="cpu") as fed:
        data = fed.RemoteDataset(upload)
        assert data.privacy_limit == 3
        with pytest.raises(fedq.NotAllowed, match="has a privacy_limit"):
            fed.RemoteLearner(zoo.mlp(), data, **QUIET, form="graph").fit(1)
