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

    said = invoke("restore", "--state", backup, "--ledgers", lost)

    assert f"{late.identifier} was uploaded after the backup" in said
    assert invoke("restore", "--state", backup, "--ledgers", lost) == said
    with fedq.connect(state=backup, device="cpu") as fed:
        with pytest.raises(fedq.RunFailed, match="cannot afford the run"):
            fed.attach(going.run.identifier).wait(120)
        fed.RemoteLearner(early.model_ref, roomy.identifier, **PRIVATE).fit(2, resume=True)
        spent = [fed.get_budget(each.identifier)["spent"] for each in (roomy, tight)]
    assert spent == pytest.approx([epsilon_of(1 + 2 + 2 + ENDLESS), epsilon_of(ENDLESS)], rel=1e-6)


def test_folders_that_do_not_belong_together_are_refused_and_left_alone(tmp_path):
    state, newer = (shutil.copytree(FIXTURE, tmp_path / name) for name in ("state", "newer"))

    def refusal(state, newer):
        return invoke("restore", "--state", state, "--ledgers", newer, status=2)

    assert "not a service's state folder" in refusal(tmp_path / "absent", newer)
    assert "has no library/" in refusal(state, tmp_path)
    assert "in another folder" in refusal(state, state)
    for folder, run in [(state, "ours"), (newer, "theirs")]:
        place = folder / "library" / ITS_UPLOAD / "privacy"
        Ledger.in_folder(place, limit=None, delta=1e-5).reserve(run, steps(1))
    before = [entry.read_bytes() for entry in state.glob("library/*/privacy/ledger/*")]
    assert "copy the backup again" in refusal(state, newer)
    assert [entry.read_bytes() for entry in state.glob("library/*/privacy/ledger/*")] == before
