"""A flipped bit in anything that is stored is named, or else changes nothing."""

import random
import shutil
from contextlib import suppress

import pytest

from fedq_common.errors import InvalidInput
from fedq_common.privacy.ledger import DamagedLedger, Ledger
from fedq_coordinator.service.catalog import open_catalog
from fedq_coordinator.state.store import open_store
from fedq_protos.reports import EvaluateOutcome, Result
from fedq_protos.wire import BadMessage, decode, encode
from support.budgets import steps
from support.jobs import Job
from support.processes import TESTS


def flipped(content, place, bit):
    return content[:place] + bytes([content[place] ^ 1 << bit]) + content[place + 1 :]


def run_in(folder):
    with open_store(folder) as store:
        run = store.find_run()
        return run and (run.id, run.plan, run.head, run.clients, run.history, run.environments)


def catalog_in(folder):
    with open_catalog(folder) as catalog:
        return catalog._entries


@pytest.mark.parametrize("kind", ["run", "service"])
async def test_a_database_is_whole_or_is_called_damaged(tmp_path, kind):
    if kind == "run":
        read, file = run_in, (await Job(tmp_path, rounds=3).run()).out / "state/fedq.sqlite"
    else:
        shutil.copytree(TESTS / "fixtures/service-1", tmp_path / "state")
        read, file = catalog_in, tmp_path / "state/service.sqlite"
    whole, draw, named = read(file.parent), random.Random(0), 0
    content = file.read_bytes()
    places = [*range(100), *(place for place, byte in enumerate(content) if byte)]

    for place in draw.sample(places, 400):
        file.write_bytes(flipped(content, place, draw.randrange(8)))
        named += 1
        with suppress(InvalidInput):
            assert read(file.parent) == whole, place
            named -= 1

    assert named > 150


async def test_a_damaged_counter_is_never_trained_on(tmp_path):
    job = await Job(tmp_path).run()
    content = (file := job.out / "state/fedq.sqlite").read_bytes()
    file.write_bytes(flipped(content, content.rindex(b'"steps":') + 8, 0))

    with pytest.raises(InvalidInput, match=r"fedq.sqlite is damaged: a row of its table clients"):
        await job.run("rounds=3")


def test_no_flipped_bit_lowers_what_a_ledger_has_charged(tmp_path):
    def charged():
        return Ledger.in_folder(tmp_path, limit=None, delta=None).beyond("run", [])

    Ledger.in_folder(tmp_path, limit=None, delta=1e-5).charge("run", "release", steps(7))
    (file,), whole = tmp_path.glob("ledger/*"), charged()
    content = file.read_bytes()

    for place in range(len(content)):
        file.write_bytes(flipped(content, place, place % 3))
        with suppress(DamagedLedger):
            assert charged() == whole

    file.write_bytes(content)
    file.with_stem("000000002").write_bytes(content)
    with pytest.raises(DamagedLedger, match="entry 2"):
        charged()


def test_no_flipped_bit_changes_a_stored_result():
    result = Result(task="t", worker="w", outcome=EvaluateOutcome(loss=0.25, accuracy=0.5))
    stored = encode(result, checksum=True)

    for place in range(len(stored)):
        for bit in range(8):
            with suppress(BadMessage):
                assert decode(flipped(stored, place, bit), Result) == result
    assert decode(stored, Result) == result
