import json
import sys

import pytest
from obstore.store import LocalStore

from fedq_common import audit
from fedq_common.errors import InvalidInput
from fedq_common.signing import SigningKey
from fedq_coordinator.dispatch.leases import Timeouts
from fedq_protos.names import Blob
from fedq_worker.site.store import STORE_FAILED
from support.guarded import invoke
from support.privacy import NOISY
from support.processes import until
from support.sites import CLASSES, Site, SiteJob

APPENDING = """
import sys
from pathlib import Path
from obstore.store import LocalStore
from fedq_common.audit import AuditLog, Event
from fedq_common.signing import SigningKey

folder, count = Path(sys.argv[1]), int(sys.argv[2])
log = AuditLog(LocalStore(folder / "state", mkdir=True), SigningKey(folder / "site.key"))
for _ in range(count):
    log.append(Event(worker="w", kind="claim", task="t", message={"sha256": "0" * 64, "size": 0}))
"""


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path, "north", key="site.key")
    site.public = invoke("key", site.file).strip()
    return site


def append(site, count, **fields):
    log = audit.AuditLog(LocalStore(site.state, mkdir=True), SigningKey(site.folder / "site.key"))
    message = Blob(sha256="0" * 64, size=0)
    for _ in range(count):
        log.append(audit.Event(worker="w", kind="claim", task="t", message=message, **fields))
    return sorted(site.state.glob("audit/*"))


def test_a_key_is_made_once_for_its_owner_alone(site, tmp_path):
    assert invoke("key", site.file).strip() == site.public
    assert site.public.startswith("ed25519:")
    assert (site.folder / "site.key").stat().st_mode & 0o077 == 0
    assert 'add key = "south.key"' in invoke("key", Site(tmp_path, "south").file, status=2)


async def test_processes_that_append_at_once_and_are_killed_leave_no_gap(site, fleet):
    def start(count):
        return fleet.start(count, program=[sys.executable, "-c", APPENDING, site.folder])

    for process in [start("100") for _ in range(4)]:
        await process.succeeds()
    assert invoke("audit", "verify", site.file).startswith("400:")

    endless = [start("1000000") for _ in range(2)]
    await until(lambda: (site.state / "audit/000000500").exists())
    for process in endless:
        process.kill()
    append(site, 1)
    assert int(invoke("audit", "verify", site.file).partition(":")[0]) > 500


def swap(files):
    second, third = files[1].read_bytes(), files[2].read_bytes()
    files[1].write_bytes(third)
    files[2].write_bytes(second)


@pytest.mark.parametrize(
    ("tamper", "problem"),
    [
        (
            lambda files: files[1].write_text(files[1].read_text().replace('"t"', '"u"')),
            "signature",
        ),
        (lambda files: files[1].write_text("{"), "garbled"),
        (lambda files: files[1].unlink(), "missing"),
        (swap, "does not follow"),
    ],
)
def test_verify_names_the_first_bad_entry(site, tamper, problem):
    tamper(append(site, 4))

    said = invoke("audit", "verify", site.file, status=1)

    assert "entry 2 " in said
    assert problem in said


def test_a_cut_or_rewritten_tail_shows_against_a_head(site):
    files = append(site, 3)
    head = invoke("audit", "verify", site.file).strip()

    files[2].unlink()
    assert invoke("audit", "verify", site.file).startswith("2:")
    assert "entry 3 " in invoke("audit", "verify", site.file, "--head", head, status=1)
    append(site, 2)
    assert "rewritten" in invoke("audit", "verify", site.file, "--head", head, status=1)


def test_a_log_goes_on_under_a_new_key(site):
    append(site, 2)
    (site.folder / "site.key").unlink()
    assert invoke("audit", "verify", site.file, "--key", site.public).startswith("2:")
    invoke("key", site.file)
    append(site, 1)

    assert "entry 1 " in invoke("audit", "verify", site.file, status=1)
    assert invoke("audit", "verify", site.file, "--key", site.public).startswith("3:")


def test_show_marks_a_cohort_that_has_changed(site):
    for run, cohort in (("one", "abcd"), ("two", "abc"), ("one", "abcd"), ("one", "abc")):
        append(site, 1, run=run, purpose="train", cohort=list(cohort))

    shown = json.loads(invoke("audit", "show", site.file, "--run=one", "--json"))

    assert [(e["n"], e["cohort_changed"]) for e in shown] == [(1, False), (3, False), (4, True)]
    assert invoke("audit", "show", site.file).count("CHANGED cohort a, b, c") == 1


async def test_a_plain_private_run_is_logged_with_its_uploads_and_its_ledger(site, tmp_path):
    site.pets |= {"classes": CLASSES, "privacy_limit": 50.0}
    privacy = NOISY | {"metric_epsilon": 2.0}
    job = await SiteJob(tmp_path / "job", [site.change()], rounds=1, privacy=privacy).run()

    entries = list(audit.entries(LocalStore(site.state)))
    (result,) = (each for each in entries if (each.kind, each.work) == ("result", "train"))
    assert result.uploads["update"].size == job.history[0]["bytes_up"]
    assert (result.ledger.name, result.ledger.length, result.round) == ("pets", 2, 1)
    assert 0 < result.ledger.epsilon <= job.history[0]["epsilon"]
    assert [each.kind for each in entries] == ["claim", "result"] * (len(entries) // 2)


async def test_nothing_but_a_refusal_leaves_while_the_log_cannot_be_written(
    site, tmp_path, monkeypatch
):
    monkeypatch.setattr("fedq._run.command.Timeouts", lambda: Timeouts(refusal=0))
    site.state.mkdir()
    (site.state / "audit").touch()

    with pytest.raises(InvalidInput, match=STORE_FAILED):
        await SiteJob(tmp_path / "job", [site]).run()
