"""Telling which worker has gone, when the broker says only how many there are."""

import time
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from fedq_common.errors import InvalidInput
from fedq_coordinator.monitoring.roster import Roster
from fedq_protos.reports import Environment
from fedq_protos.service import SiteInfo, WorkerInfo
from fedq_protos.site import Site
from fedq_worker.worker import name_for


def environment(name=None):
    return Environment(fedq="0", torch="0", device="cpu", abilities=[], name=name)


@pytest.fixture
def site(monkeypatch):
    """Two workers. Each step is half a second, in which some are heard and then all counted."""
    roster, clock = Roster(), SimpleNamespace(now=100.0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)

    def step(count, *heard, times=1):
        for _ in range(times):
            clock.now += 0.5
            for worker in heard:
                roster.hear("pool", worker, environment(f"host-{worker}"))
            roster.count("pool", count)
        return states()

    def listed(count, **busy):
        workers = [
            WorkerInfo(identifier=k, environment=environment(), busy=v) for k, v in busy.items()
        ]
        roster.listed(SiteInfo(name="pool", queued=0, connected=count, workers=workers))
        return states()

    def states():
        return {
            each.identifier: "lost" if each.lost_at else "here" if each.is_present else "?"
            for each in roster.workers("pool")
        }

    step(2, "older", "newer")
    return SimpleNamespace(step=step, listed=listed)


@pytest.mark.parametrize(("dead", "live"), [("older", "newer"), ("newer", "older")])
def test_the_worker_that_is_lost_is_the_one_no_longer_heard(site, dead, live):
    with capture_logs() as logs:
        assert site.step(1) == {dead: "?", live: "?"}
        site.step(1, dead)  # It was still in the inbox.
        assert site.step(1, live, times=8) == {dead: "lost", live: "here"}
        assert site.step(2, dead) == {dead: "here", live: "here"}

    told = [(each["event"], each["worker_name"]) for each in logs]
    assert told == [("worker lost", f"host-{dead}"), ("worker is back", f"host-{dead}")]


def test_of_two_idle_workers_neither_is_called_lost_until_one_answers(site):
    assert site.step(1, times=100) == {"older": "?", "newer": "?"}
    assert site.listed(1, older=False) == {"older": "here", "newer": "lost"}


def test_a_dead_worker_that_still_holds_a_task_does_not_stand_for_the_live_one(site):
    assert site.listed(1, newer=True) == {"older": "?", "newer": "?"}


def test_a_replacement_is_noticed_though_the_count_never_changed(site):
    states = site.step(2, "older", "third", times=10)

    assert states == {"older": "here", "third": "here", "newer": "lost"}


def test_a_worker_that_works_on_without_being_counted_is_not_lost(site):
    with capture_logs() as logs:
        for _ in range(20):
            site.step(0, "older", "newer")
            site.step(0, times=2)

    assert logs == []


def test_only_the_pool_tells_its_hosts_name_unasked(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "ward-7.hospital.example")
    pool, private = Site(), Site(name="north")

    assert (name_for(pool, None), name_for(private, None)) == ("ward-7.hospital.example", None)
    assert name_for(pool, "Zürich 1") == name_for(private, "Zürich 1") == "Zürich 1"
    for name in ("", " ", "two\nlines", "\x1b[2J", "x" * 101):
        with pytest.raises(InvalidInput, match="1 to 100 printable characters"):
            name_for(pool, name)


def test_a_name_does_not_make_workers_differ():
    assert environment("one").as_recorded() == environment().as_recorded()
    assert "name" not in environment().model_dump()
