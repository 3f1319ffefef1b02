"""Making a state folder from a backup safe to serve: no ledger may forget what came after it.

Newer entries alone are not enough. They hold only a reservation for a run that was going on, and a
run that is set back trains its rounds again, with fresh noise.
"""

import asyncio
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from fedq_common.errors import InvalidInput
from fedq_common.privacy.accounting import require_opacus
from fedq_common.privacy.ledger import Ledger
from fedq_coordinator.service.budgets import Bill, Budgets
from fedq_coordinator.service.callers import label
from fedq_coordinator.service.catalog import (
    DATABASE,
    Catalog,
    DataEntry,
    DatasetEntry,
    RunEntry,
    open_catalog,
)
from fedq_coordinator.service.folders import Folders
from fedq_coordinator.service.ledger_copies import copies_of, ledger_at, require_up_to_date
from fedq_coordinator.service.privacy_limits import read_limit, with_limits
from fedq_coordinator.state import privacy_cost
from fedq_coordinator.state.store import open_store
from fedq_protos.service import Done, Limit

# A sealed upload may have been given a limit that is now lost.
_NOTHING_LEFT = Limit(privacy_limit=1e-6)


def catch_up_ledgers(state: Path, newer: Path, sealed: Collection[str]) -> Iterator[str]:
    """`newer` is laid out like `state`, and needs only its ledgers. Says what became of each."""
    _require_a_pair(state, newer)
    with open_catalog(state) as catalog:
        folders = Folders(state)
        budgets = Budgets(catalog, folders)
        uploads = {it.info.identifier: it for it in catalog.all(DataEntry) if not it.parents}
        for stray in set(sealed) - uploads.keys():
            raise InvalidInput(f"--seal: the backup has no upload {stray}")
        copies = copies_of(uploads, folders, newer, without=sealed)
        if copies:
            require_opacus()
        require_up_to_date(copies, uploads)
        kept = dict(_released_by_runs(catalog, folders, budgets))

        found = {name: read_limit(its.new) for name, its in copies.items()}
        limits = {
            name: limit
            for name, limit in (found | dict.fromkeys(sealed, _NOTHING_LEFT)).items()
            if limit and not uploads[name].privacy_limit
        }
        yield from _impose(limits, catalog)
        for name in sealed:
            ledger_at(folders.ledger_entries(name)).seal()
            yield f"{label(uploads[name].info)} is sealed, and no run can use it; delete it"
        for name, its in copies.items():
            _write_off(ledger_at(its.own), name, kept, f"lost at entry {its.catch_up()}")
            yield f"{label(uploads[name].info)}: {budgets.balance(catalog.get(DataEntry, name))}"
        for name in sorted(each.parent.name for each in newer.glob("library/*/privacy")):
            if name not in uploads:
                yield f"{name} is not in the backup, and is gone with what it had spent"
        if not copies and not sealed:
            yield "No upload in the backup has a privacy ledger, so there is nothing to do."


def _require_a_pair(state: Path, newer: Path) -> None:
    if not (state / DATABASE).is_file():
        raise InvalidInput(f"{state} is not a service's state folder")
    # A copy of no ledgers is an empty folder.
    if not (newer / "library").is_dir() and (not newer.is_dir() or any(newer.iterdir())):
        raise InvalidInput(f"{newer} is not a copy of a service's state folder: it has no library/")
    if newer.samefile(state):
        raise InvalidInput("the newer ledgers must be in another folder than the restored state")


def _impose(limits: dict[str, Limit], catalog: Catalog) -> Iterator[str]:
    """Limits that the backup lacks. A run from before one must not go on under it."""
    before = {each.info.identifier: each for each in catalog.all(DataEntry)}
    after = with_limits(before.values(), limits)
    changed: list[Any] = [each for name, each in after.items() if each != before[name]]
    ending = {"state": "stopped", "ended": time.time()}
    stopped = [
        run.model_copy(update={"info": run.info.model_copy(update=ending)})
        for run in catalog.all(RunEntry)
        if run.info.state == "running" and limits.keys() & run.origins
    ]

    async def record() -> None:
        async with catalog.changing:
            await catalog.record(None, Done(), put=[*changed, *stopped])

    asyncio.run(record())
    for run in stopped:
        yield f"run {run.info.identifier} is stopped, as its data now has a privacy_limit"


def _released_by_runs(
    catalog: Catalog, folders: Folders, budgets: Budgets
) -> Iterator[tuple[str, Bill]]:
    """As far as the backup knows, for each run that could go on."""
    for run in (each for each in catalog.all(RunEntry) if each.bill and not each.discarded):
        info = run.info
        if info.kind != "train":
            if info.state == "running":
                yield info.identifier, {}
        elif all(each in catalog for each in info.datasets.values()):
            with open_store(folders.run(info.identifier) / "state") as store:
                stored = store.find_run()
                charges = privacy_cost.cost_so_far(stored) if stored else []
            datasets = {key: catalog.get(DatasetEntry, each) for key, each in info.datasets.items()}
            yield info.identifier, budgets.bill(charges, datasets)


def _write_off(ledger: Ledger, upload: str, kept: dict[str, Bill], occasion: str) -> None:
    """The same occasion again charges nothing more."""
    for run, bill in kept.items():
        ledger.refund(f"{run} {occasion}", ledger.beyond(run, bill.get(upload, [])))
        # It must reserve the rest anew, and fails if that no longer fits.
        ledger.refund(run, bill.get(upload, []))
    for run in ledger.balance().open_runs:
        ledger.refund(run, ledger.beyond(run, []))
