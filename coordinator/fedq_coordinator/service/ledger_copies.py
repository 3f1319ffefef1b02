"""A ledger in a backup beside its newer copy: whether that can be relied on, and copying it."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from fedq_common.errors import InvalidInput
from fedq_common.files import replacing, sync
from fedq_common.privacy.ledger import Ledger
from fedq_coordinator.service.catalog import (
    DataEntry,
)
from fedq_coordinator.service.folders import Folders
from fedq_coordinator.service.privacy_limits import LIMIT_FILE, read_limit


def ledger_at(entries: Path) -> Ledger:
    return Ledger.in_folder(entries.parent, limit=None, delta=None)


class Copies(NamedTuple):
    """Of one ledger's entries. Those never change, so two copies differ only in their length."""

    own: Path
    new: Path

    def fault(self, *, is_limited: bool) -> str | None:
        """Why the newer copy cannot be relied on."""
        if not self.new.is_dir():
            return "the newer copy lacks its ledger" if is_limited else None
        try:
            ledger_at(self.new).count_entries()
            read_limit(self.new)
        except InvalidInput as error:
            return f"in the newer copy, {error}"
        for entry in self.own.glob("*.json"):
            if not (theirs := self.new / entry.name).exists():
                if is_limited:
                    return f"the newer copy lacks {entry.name}, which the backup has"
            elif entry.name != LIMIT_FILE and theirs.read_bytes() != entry.read_bytes():
                return f"the copies differ; if {entry} is the damaged one, delete it"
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


def copies_of(
    uploads: dict[str, DataEntry], folders: Folders, newer: Path, without: Collection[str]
) -> dict[str, Copies]:
    """Of each upload that has a ledger, or should have."""
    copies = {
        name: Copies(own := folders.ledger_entries(name), newer / own.relative_to(folders.root))
        for name in uploads
        if name not in without
    }
    return {
        name: its
        for name, its in copies.items()
        if uploads[name].privacy_limit or its.own.exists() or its.new.exists()
    }


def require_up_to_date(copies: dict[str, Copies], uploads: dict[str, DataEntry]) -> None:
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
