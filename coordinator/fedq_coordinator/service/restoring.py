"""Making a state folder from a backup safe to serve: no ledger may forget what came after it.

Newer entries alone are not enough. They hold only a reservation for a run that was going on, and a
run that is set back trains its rounds again, with fresh noise.
"""

import asyncio
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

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
from fedq_coordinator.service.limits import LIMIT_FILE, read_limit, with_limits
from fedq_coordinator.store import open_store
from fedq_protos.service import Done


def catch_up_ledgers(state: Path, newer: Path, sealed: Collection[str]) -> Iterator[str]:
    """`newer` is laid out like `state`, and needs only its ledgers. Says what became of each."""
    _require_a_pair(state, newer)
    with open_catalog(state) as catalog:
        folders = Folders(state)
        budgets = Budgets(catalog, folders)
        uploads = {it.info.identifier: it for it in catalog.all(KeptData) if not it.parents}
        for stray in set(sealed) - uploads.keys():
            raise InvalidInput(f"--seal: the backup has no upload {stray}")
        copies = {
            name: _Copies(folders.ledger_entries(name), newer / "library" / name / "privacy/ledger")
            for name in uploads
            if name not in sealed
        }
        copies = {name: its for name, its in copies.items() if its.own.exists() or its.new.exists()}
        if copies:
            require_opacus()
        _require_up_to_date(copies, uploads)
        _restore_limits(catalog, copies)

        for name in sealed:
            _ledger_at(folders.ledger_entries(name)).seal()
            yield f"{label(uploads[name].info)} is sealed, and no private run can use it; delete it"
        kept = dict(_released_by_runs(catalog, folders, budgets))
        for name, its in copies.items():
            _write_off(_ledger_at(its.own), name, kept, f"lost at entry {its.catch_up()}")
            yield f"{label(uploads[name].info)}: {budgets.balance(catalog.get(KeptData, name))}"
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


def _ledger_at(entries: Path) -> Ledger:
    return Ledger.in_folder(entries.parent, limit=None, delta=None)


class _Copies(NamedTuple):
    """Of one ledger's entries. Those never change, so two copies differ only in their length."""

    own: Path
    new: Path

    def fault(self, *, is_limited: bool) -> str | None:
        """Why the newer copy cannot be relied on."""
        try:
            if self.new.is_dir():
                _ledger_at(self.new).count_entries()
                read_limit(self.new)
        except InvalidInput as error:
            return f"in the newer copy, {error}"
        for entry in self.own.glob("*.json"):
            if not (theirs := self.new / entry.name).exists():
                if is_limited:
                    return f"the newer copy lacks {entry.name}, which the backup has"
            elif entry.name != LIMIT_FILE and theirs.read_bytes() != entry.read_bytes():
                return f"the two copies of {entry.name} differ"
        return None

    def catch_up(self) -> int:
        """Returns the newer copy's length."""
        self.own.mkdir(parents=True, exist_ok=True)
        for entry in (entries := sorted(self.new.glob("*.json"))):
            if not (self.own / entry.name).exists():
                with replacing(self.own / entry.name) as draft:
                    shutil.copyfile(entry, draft)
        for folder in (self.own, *self.own.parents[:2]):
            sync(folder)
        return sum(entry.name != LIMIT_FILE for entry in entries)


def _require_up_to_date(copies: dict[str, _Copies], uploads: dict[str, KeptData]) -> None:
    faults = [
        f"  {name}: {fault}"
        for name, its in copies.items()
        if (fault := its.fault(is_limited=bool(uploads[name].privacy_limit)))
    ]
    if faults:
        advice = (
            "Nothing was changed. If the state folder has been restored or used already, copy the "
            "backup again. Otherwise give newer --ledgers, or --seal ID for an upload that was "
            "deleted or whose entries are lost."
        )
        raise InvalidInput(
            "\n".join(["what these uploads have spent is unknown:", *faults, advice])
        )


def _restore_limits(catalog: Catalog, copies: dict[str, _Copies]) -> None:
    """Those that were set after the backup, on uploads from before it."""
    before = {each.info.identifier: each for each in catalog.all(KeptData)}
    limits = {
        name: limit
        for name, its in copies.items()
        if not before[name].privacy_limit and (limit := read_limit(its.new))
    }
    after = with_limits(before.values(), limits)

    async def record() -> None:
        async with catalog.changing:
            changed = [each for name, each in after.items() if each != before[name]]
            await catalog.record(None, Done(), put=changed)  # type: ignore[arg-type]

    asyncio.run(record())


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


def _write_off(ledger: Ledger, upload: str, kept: dict[str, Bill], occasion: str) -> None:
    """The same occasion again charges nothing more."""
    for run, bill in kept.items():
        ledger.refund(f"{run} {occasion}", ledger.beyond(run, bill.get(upload, [])))
        # It must reserve the rest anew, and fails if that no longer fits.
        ledger.refund(run, bill.get(upload, []))
    for run in ledger.balance().open_runs:
        ledger.refund(run, ledger.beyond(run, []))
