"""version-1/ was written by commit 017b84e. Never write it again: mend the code instead."""

import hashlib
import json
import re
import shutil
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import msgpack
import pytest

from fedq._api.job import differences, job_for, with_defaults
from fedq._api.optimizers import Adam
from fedq_common import errors
from fedq_common.seeds import derive_seed
from fedq_coordinator.rounds import tasks
from fedq_coordinator.state import privacy_cost
from fedq_coordinator.state.assignments import assign
from fedq_coordinator.state.store import open_store
from fedq_protos import canonical, privacy, reports, service, surveys
from fedq_protos import tasks as task_messages
from fedq_protos.canonical import canonical_json
from fedq_protos.job import DataSettings
from fedq_protos.site import SiteDataset
from fedq_protos.wire import decode, encode
from fedq_worker.trainer.privacy.fingerprints import division_of, marks_of
from fedq_worker.trainer.privacy.releases import StoredRelease
from support.processes import TESTS

GOLDEN = Path(__file__).parent / "version-1"
HASHES = json.loads((GOLDEN / "hashes.json").read_text())
KINDS = {
    each.wire_type: each
    for module in (privacy, reports, service, surveys, task_messages)
    for each in vars(module).values()
    if getattr(each, "wire_type", None)
}
with (GOLDEN / "messages.msgpack").open("rb") as file:
    BODIES = [(fields["type"], msgpack.packb(fields)) for fields in msgpack.Unpacker(file)]


def golden(wire_type):
    return [decode(body, KINDS[kind]) for kind, body in BODIES if kind == wire_type]


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.parametrize("wire_type", dict(BODIES))
def test_a_message_is_read_and_written_as_it_was(wire_type):
    in_order = partial(msgpack.unpackb, object_pairs_hook=list)

    written = [in_order(encode(each)) for each in golden(wire_type)]

    assert written == [in_order(body) for kind, body in BODIES if kind == wire_type]


def test_releases_and_tasks_keep_their_names():
    assert [StoredRelease(None, task, None, None).name for task in golden("Task")] == HASHES[
        "releases"
    ]
    assert [sha256(canonical_json(task.work)) for task in golden("Task")] == HASHES["work"]
    questions = [canonical_json(each, without={"run"}) for each in golden("Survey")]
    assert [*map(sha256, questions)] == HASHES["surveys"]
    assert {each.kind for each in golden("Survey")} == {"survey"}


def test_a_new_field_changes_a_releases_name_only_once_it_is_used(monkeypatch):
    class Later(task_messages.Task):
        hint: int = 0

    first = canonical._FIRST_FIELDS
    monkeypatch.setitem(first, Later, first[task_messages.Task])
    fields = dict(golden("Task")[0])

    assert StoredRelease(None, Later(**fields), None, None).name == HASHES["releases"][0]
    assert StoredRelease(None, Later(**fields, hint=1), None, None).name != HASHES["releases"][0]


def test_datasets_keep_their_fingerprints():
    sizes = SimpleNamespace(by_name={"train": [SimpleNamespace(rows=3), SimpleNamespace(rows=4)]})
    for known in HASHES["datasets"]:
        dataset = SiteDataset(**known["keys"])
        assert division_of(dataset, sizes, 7, lambda: None).name == known["division"]
        assert list(marks_of(dataset, lambda: None)) == known["marks"]
    divisions = [canonical_json(each, without={"id", "dataset"}) for each in golden("Federate")]
    assert divisions == HASHES["federations"]


@pytest.mark.parametrize("name", HASHES["runs"])
def test_a_stored_run_makes_the_same_tasks_and_charges(tmp_path, name):
    state = shutil.copytree(TESTS / "fixtures" / name / "out" / "state", tmp_path / "state")

    with open_store(state) as store:
        run = store.find_run()

    clients = assign(run, list(run.clients))
    assert {
        "tasks": [tasks.training_task(run, "inbox", [each], 3).id for each in clients],
        "divisions": sorted({each.division for each in privacy_cost.cost_of(run.plan)}),
    } == HASHES["runs"][name]


def test_seeds_are_derived_as_they_were():
    assert [[*keys, derive_seed(*keys)] for *keys, _ in HASHES["seeds"]] == HASHES["seeds"]


def test_a_learner_resumes_a_fit_whose_settings_lack_a_key():
    stored = json.loads((GOLDEN / "learner-settings.json").read_text())
    job = job_for(DataSettings(dataset="abc"), "cross_entropy", 8, Adam(), None, 0, {}, {})
    now = job.model_dump(mode="json", exclude={"rounds"})
    del stored["train"]["shuffle"]  # As if it had come later.

    assert list(differences(with_defaults(stored), now)) == []


def test_errors_keep_the_names_by_which_they_travel():
    names = "FedqError InvalidInput RunFailed NotFound NotAllowed InUse OverBudget RunStopped"
    for name in [*names.split(), "TimedOut", "Unreachable"]:
        assert getattr(errors, name).__name__ == name


def test_every_module_that_is_named_in_a_string_exists():
    """The first two are in stored pickles and recipes."""
    named = {"fedq_common.forms.code_form", "fedq_common.forms.hugging_face"}
    for path in TESTS.parent.glob("*/fedq*/**/*.py"):
        named.update(re.findall(r'"(fedq(?:_[a-z]+\.|\._)[\w.]+)[":]', path.read_text()))

    assert {"fedq_worker.trainer", "fedq._api.host"} < named
    assert [name for name in named if not find_spec(name)] == []
