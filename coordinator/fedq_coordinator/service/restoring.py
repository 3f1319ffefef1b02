"""Making a state folder from a backup safe to serve: no ledger may forget what came after it.

Newer entries alone are not enough. They hold only a reservation for a run that was going on, and a
run that is set back trains its rounds again, with fresh noise.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

from fedq_common.errors import InvalidInput
from fedq_common.files import replacing, sync
from fedq_common.privacy.accounting import require_opacus
from fedq_common.privacy.ledger import Ledger
from fedq_coordinator import costs
from fedq_coordinator.service.budgets import Bill, Budgets
from fedq_coordinator.service.callers import label
from fedq_coordinator.service.catalog import (
    DATABASE,
    Catalog,
    KeptData,
    KeptDataset,
    KeptRun,
    open_catalog,
)
from fedq_coordinator.service.folders import Folders
from fedq_coordinator.store import open_store


def catch_up_ledgers(state: Path, newer: Path) -> Iterator[str]:
    """`newer` is laid out like `state`, and needs only its ledgers. Says what became of each."""
    require_opacus()
    if not (state / DATABASE).is_file():
        raise InvalidInput(f"{state} is not a service's state folder")
    if not (newer / "library").is_dir():
        raise InvalidInput(f"{newer} is not a copy of a service's state folder: it has no library/")
    if newer.samefile(state):
        raise InvalidInput("the newer ledgers must be in another folder than the restored state")
    with open_catalog(state) as catalog:
        folders = Folders(state)
        budgets = Budgets(catalog, folders)
        kept = dict(_released_by_runs(catalog, folders, budgets))
        for source in sorted(newer.glob("library/*/privacy")):
            if upload := catalog.find(KeptData, name := source.parent.name):
                length = _copy_entries(source / "ledger", folders.item(name) / "privacy" / "ledger")
                ledger = Ledger.in_folder(folders.item(name) / "privacy", limit=None, delta=None)
                _write_off(ledger, name, kept, f"lost at entry {length}")
                yield f"{label(upload.info)}: {budgets.balance(upload)}"
            else:
                yield f"{name} was uploaded after the backup, and is gone with what it had spent"
        for own in sorted(state.glob("library/*/privacy")):
            if not (newer / own.relative_to(state)).is_dir():
                yield f"{own.parent.name} has no newer ledger; if it was deleted, delete it again"


def _released_by_runs(
    catalog: Catalog, folders: Folders, budgets: Budgets
) -> Iterator[tuple[str, Bill]]:
    """As far as the backup knows, for each run that could go on."""
    for run in (each for each in catalog.all(KeptRun) if each.bill and not each.discarded):
        info = run.info
        if info.kind != "train":
            if info.state == "running":
                yield info.identifier, {}
        elif all(each in catalog for each in info.datasets.values()):
            with open_store(folders.run(info.identifier) / "state") as store:
                stored = store.find_run()
                charges = costs.cost_so_far(stored) if stored else []
            datasets = {key: catalog.get(KeptDataset, each) for key, each in info.datasets.items()}
            yield info.identifier, budgets.bill(charges, datasets)


def _copy_entries(source: Path, target: Path) -> int:
    """Entries never change, so two copies of a ledger differ only in their length."""
    target.mkdir(parents=True, exist_ok=True)
    entries = sorted(source.glob("*.json"))
    for entry in entries:
        if (ours := target / entry.name).exists() and ours.read_bytes() != entry.read_bytes():
            raise InvalidInput(
                f"{ours} differs from {entry}, so the restored folder has been used or one of "
                "them is damaged; copy the backup again"
            )
    for entry in (each for each in entries if not (target / each.name).exists()):
        with replacing(target / entry.name) as draft:
            shutil.copyfile(entry, draft)
    for folder in (target, *target.parents[:2]):
        sync(folder)
    return len(entries)


def _write_off(ledger: Ledger, upload: str, kept: dict[str, Bill], occasion: str) -> None:
    """The same occasion again charges nothing more."""
    for run, bill in kept.items():
        ledger.refund(f"{run} {occasion}", ledger.beyond(run, bill.get(upload, [])))
        # It must reserve the rest anew, and fails if that no longer fits.
        ledger.refund(run, bill.get(upload, []))
    for run in ledger.balance().open_runs:
        ledger.refund(run, ledger.beyond(run, []))
