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

PLAIN = QUIET | {"form": "graph"}
PRIVATE = PLAIN | {"privacy": {"noise_multiplier": 2.0}}
ENDLESS = 30_000  # epochs, and so many steps that the ledger counts them by RDP
pytestmark = pytest.mark.usefixtures("thread_host")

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


@pytest.fixture(scope="module")
def charged_once(tmp_path_factory):
    with fedq.connect(state=(state := tmp_path_factory.mktemp("state")), device="cpu") as fed:
        upload = fed.RemoteDataset(records(40), privacy_limit=100).identifier
    ledger_in(state, upload).charge("first", "a", steps(1))
    return state, upload


@pytest.fixture
def limited(charged_once, tmp_path):
    """A backup and a newer copy, each with one entry in the ledger of a limited upload."""
    state, upload = charged_once
    return *(shutil.copytree(state, tmp_path / name) for name in ("backup", "newer")), upload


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


@pytest.fixture(scope="module")
def limited_later(tmp_path_factory):
    """The backup has a plain run going on. That was then deleted, and its upload given a limit."""
    folder = tmp_path_factory.mktemp("limited-later")
    lost, backup = folder / "lost", folder / "backup"
    with fedq.connect(state=lost, device="cpu") as fed:
        upload = fed.RemoteDataset(records(40)).identifier
        (learner := fed.RemoteLearner(zoo.mlp(), upload, **PLAIN)).fit(ENDLESS, wait=False)
    shutil.copytree(lost, backup)
    with fedq.connect(state=lost, device="cpu") as fed:
        (run := fed.attach(learner.run.identifier)).stop()
        run.delete()
        data = fed.RemoteDataset(upload)
        for terms in ({"privacy_delta": 1e-5}, {"privacy_limit": 3}):
            fed.RemoteDataset(inputs=data.inputs, labels=data.labels, **terms)
            for entry in lost.glob("library/*/privacy/ledger/*"):
                if not (copy := folder / "ledgers" / entry.relative_to(lost)).exists():
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(entry, copy)
    return backup, folder / "ledgers", upload, run.identifier


@pytest.mark.parametrize("sealed", [False, True])
def test_a_limit_that_was_set_after_the_backup_is_not_lost(limited_later, tmp_path, sealed):
    backup, ledgers, upload, run = limited_later
    state = shutil.copytree(backup, tmp_path / "state")

    assert f"run {run} is stopped" in restore(state, ledgers, *["--seal", upload] * sealed)

    with fedq.connect(state=state, device="cpu") as fed:
        assert fed.attach(run).state == "stopped"
        with pytest.raises(fedq.NotAllowed, match="from before its data had a privacy_limit"):
            fed.attach(run).resume()
        with pytest.raises(fedq.FedqError, match="sealed" if sealed else "has a privacy_limit"):
            fed.fetch_dataset(upload)
        if not sealed:
            assert fed.get_budget(upload).items() >= {"limit": 3, "delta": 1e-5}.items()


def test_an_emptied_catalog_is_not_taken_for_a_new_one(tmp_path):
    state = shutil.copytree(FIXTURE, tmp_path / "state")
    (state / "service.sqlite").write_bytes(b"")

    assert "is empty or was lost" in restore(state, FIXTURE, status=2)
    with pytest.raises(fedq.FedqError, match="is empty or was lost"):
        fedq.connect(state=state, device="cpu")
    assert (state / "library" / ITS_UPLOAD).is_dir()
