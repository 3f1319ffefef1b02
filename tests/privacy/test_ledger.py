"""A budget that cannot be overspent, in a folder and on an S3 server."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import obstore
import pytest

from fedq_common.errors import OverBudget
from fedq_common.privacy import ledger as ledgers
from fedq_common.privacy.ledger import DamagedLedger, Ledger
from fedq_worker.site.store import connect
from fedq_worker.trainer_protocol import StoreAddress
from support.budgets import cost, race, reserves, steps
from support.s3 import KEYS, s3_server


@pytest.fixture(params=["folder", "s3"])
def address(request, tmp_path):
    if request.param == "folder":
        yield StoreAddress(place=str(tmp_path), options={})
        return
    with s3_server() as s3:
        options = KEYS | {"endpoint": s3.meta.endpoint_url}
        yield StoreAddress(place=f"s3://north-fedq/{tmp_path.name}", options=options)


def ledger_at(address, affords=10, delta=1e-5):
    return Ledger(connect(address), "ledger", limit=cost(affords), delta=delta)


def test_runs_compose_and_a_refusal_says_what_is_left(address):
    ledger_at(address).reserve("first", steps(6))
    ledger_at(address).reserve("first", steps(6))

    with pytest.raises(OverBudget, match=f"{cost(10) - cost(6):.3g} left of {cost(10):g}"):
        ledger_at(address).reserve("second", steps(5))

    ledger_at(address).reserve("second", steps(4))
    balance = ledger_at(address).balance()
    assert (balance.spent, balance.left, balance.open_runs) == (0, 0, ["first", "second"])


def test_a_release_is_charged_once_and_only_the_rest_is_refunded(address):
    ledger = ledger_at(address)
    ledger.reserve("run", steps(10))
    for release in ["a", "b", "a"]:
        ledger_at(address).charge("run", release, steps(3))

    ledger.refund("run")

    assert ledger.balance().spent == ledger.balance().committed == cost(6)
    ledger.charge("run", "c", steps(4))
    with pytest.raises(OverBudget):
        ledger.charge("run", "d", steps(1))


def test_a_run_that_is_settled_as_a_whole_can_go_on_later(tmp_path):
    ledger = Ledger.in_folder(tmp_path / "new", limit=cost(10), delta=1e-5)
    for planned, computed in [(10, 4), (10, 6), (10, 4)]:
        ledger.reserve("run", steps(planned))
        ledger.refund("run", computed=steps(computed))

    assert ledger.balance().committed == cost(6)


def test_a_lowered_limit_stops_a_run_that_has_its_reservation(address):
    ledger_at(address).reserve("run", steps(10))

    with pytest.raises(OverBudget):
        ledger_at(address, affords=6).charge("run", "a", steps(10))


def test_a_looser_delta_does_not_bring_budget_back(address):
    ledger_at(address).reserve("first", steps(10))

    with pytest.raises(OverBudget):
        ledger_at(address, delta=1e-2).reserve("second", steps(1))


@pytest.mark.parametrize("mishap", ["lost", "damaged"])
def test_a_ledger_with_a_hole_allows_nothing(address, mishap):
    for run in "ab":
        ledger_at(address).reserve(run, steps(3))
    store, key = connect(address), "ledger/000000001.json"
    obstore.delete(store, key) if mishap == "lost" else obstore.put(store, key, b"")

    with pytest.raises(DamagedLedger, match="entry 1 of the privacy ledger"):
        ledger_at(address).reserve("c", steps(1))


def test_of_writers_that_all_saw_room_only_one_gets_the_last_of_it(address, monkeypatch):
    have_decided, turn, create = threading.Barrier(3), threading.Lock(), ledgers.create_once

    def create_when_all_have_decided(*args):
        have_decided.wait(60)
        with turn:  # The S3 stand-in does not make its own check and write atomic.
            return create(*args)

    monkeypatch.setattr(ledgers, "create_once", create_when_all_have_decided)
    rivals = [ledger_at(address) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(reserves, rivals, "abc")) == [False, False, True]


@pytest.mark.processes
def test_two_processes_cannot_both_spend_the_last_of_it(tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["opacus", "fedq_common.privacy.ledger"])
    folders = [tmp_path / str(number) for number in range(30)]
    start, wins = context.Barrier(2), context.Queue()
    rivals = [context.Process(target=race, args=(folders, run, start, wins)) for run in "ab"]
    for rival in rivals:
        rival.start()

    outcomes = [wins.get(timeout=200) for _ in range(2 * len(folders))]

    for rival in rivals:
        rival.join()
    assert sorted(outcomes) == sorted((f, won) for f in folders for won in (False, True))
