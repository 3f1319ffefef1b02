"""A dataset's privacy budget, as numbered entries that are created once and never changed.

Whoever writes entry n has read all before it, and the store lets only one writer create it. So two
processes cannot both spend the last of a budget, and nothing needs a lock.
"""

import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

import obstore
from obstore.store import LocalStore, ObjectStore
from pydantic import BaseModel

from fedq_common.errors import InvalidInput, OverBudget
from fedq_common.object_store import create_once, read
from fedq_common.privacy.accounting import epsilon
from fedq_protos.privacy import Balance, Charge

# Steps, by the charge that stands for one of them.
_Steps = Counter[Charge]


class DamagedLedger(InvalidInput):
    """What was spent is unknown, so nothing more can be."""


class _Entry(BaseModel):
    kind: Literal["reserve", "charge", "refund", "seal"]
    run: str
    delta: float | None
    charges: Sequence[Charge] = ()
    release: str | None = None

    def stored_as(self, number: int) -> bytes:
        """A worker of the first release ignores the checksum, and writes none."""
        fields = self.model_dump(mode="json")
        return json.dumps(fields | {"checksum": _checksum(number, fields)}).encode()

    @classmethod
    def read(cls, number: int, stored: bytes) -> Self:
        """Raises ValueError if it is damaged, or is not the entry of that number."""
        entry, fields = cls.model_validate_json(stored), json.loads(stored)
        if "checksum" in fields and fields.pop("checksum") != _checksum(number, fields):
            raise ValueError("it does not match its checksum")
        return entry


def _checksum(number: int, fields: object) -> int:
    return zlib.crc32(json.dumps([number, fields]).encode())


def _steps_in(charges: Iterable[Charge]) -> _Steps:
    steps = _Steps()
    for charge in charges:
        steps[charge.model_copy(update={"steps": 1})] += charge.steps
    return steps


def _charges_for(steps: _Steps) -> list[Charge]:
    return [one.model_copy(update={"steps": count}) for one, count in steps.items()]


class Ledger:
    """Its methods block. Threads may share a store, but each needs a Ledger of its own."""

    def __init__(
        self, store: ObjectStore, prefix: str, *, limit: float | None, delta: float | None
    ) -> None:
        """Without a delta it can only read and refund, at the delta of its entries."""
        self._store, self._prefix, self._limit, self._delta = store, prefix, limit, delta
        self._length = 0
        self._reserved = defaultdict[str, _Steps](Counter)
        self._charged = defaultdict[str, _Steps](Counter)
        self._releases: set[tuple[str, str | None]] = set()

    @classmethod
    def in_folder(cls, folder: Path, *, limit: float | None, delta: float | None) -> Self:
        return cls(LocalStore(folder, mkdir=True), "ledger", limit=limit, delta=delta)

    def reserve(self, run: str, charges: Sequence[Charge]) -> None:
        """Set aside a run's whole cost, or raise OverBudget. Asking again adds only the excess."""
        self._append(_Entry(kind="reserve", run=run, delta=self._delta, charges=charges))

    def require_room(self, run: str, charges: Sequence[Charge]) -> None:
        """Raise OverBudget if `reserve` would, and write nothing."""
        self._catch_up()
        self._require_room(run, self._reserved[run] | _steps_in(charges) | self._charged[run])

    def charge(self, run: str, release: str, charges: Sequence[Charge]) -> None:
        """Pay for a release, once however often it is named: out of the run's reservation while
        that lasts, and then out of what is left. Raises OverBudget.
        """
        self._append(
            _Entry(kind="charge", run=run, delta=self._delta, charges=charges, release=release)
        )

    def refund(self, run: str, computed: Sequence[Charge] = ()) -> None:
        """End the run's reservation. What was charged stays spent. So does `computed`, the run's
        total so far, for a caller that does not charge release by release.
        """
        self._append(_Entry(kind="refund", run=run, delta=self._delta, charges=computed))

    def seal(self) -> None:
        """For a ledger that may have lost entries. From now on it is as good as damaged."""
        with suppress(DamagedLedger):
            self._catch_up()
            self._create_next(_Entry(kind="seal", run="", delta=None))

    def count_entries(self) -> int:
        """Quick, and needs no accountant."""
        self._catch_up()
        return self._length

    def beyond(self, run: str, known: Sequence[Charge]) -> list[Charge]:
        """What the run has reserved or been charged, apart from `known`."""
        self._catch_up()
        return _charges_for((self._reserved[run] | self._charged[run]) - _steps_in(known))

    def balance(self) -> Balance:
        self._catch_up()
        committed = self._epsilon(self._committed().values())
        return Balance(
            limit=self._limit,
            delta=self._delta,
            spent=min(committed, self._epsilon(self._charged.values())),
            committed=committed,
            open_runs=[run for run, held in self._reserved.items() if held - self._charged[run]],
        )

    def _append(self, entry: _Entry) -> None:
        while True:
            self._catch_up()
            before = self._reserved[entry.run], self._charged[entry.run]
            if (after := self._after(entry)) == before:
                return
            # Even within a reservation, since the limit may have been lowered.
            if entry.kind != "refund":
                self._require_room(entry.run, after[0] | after[1])
            # If another writer got there first, the next pass reads its entry and decides again.
            self._create_next(entry)

    def _create_next(self, entry: _Entry) -> None:
        create_once(self._store, self._key(self._length + 1), entry.stored_as(self._length + 1))

    def _after(self, entry: _Entry) -> tuple[_Steps, _Steps]:
        """What its run would have reserved, and been charged."""
        reserved, charged = self._reserved[entry.run], self._charged[entry.run]
        steps = _steps_in(entry.charges)
        if entry.kind == "reserve":
            return reserved | steps, charged
        if entry.kind == "refund":
            return Counter(), charged | steps
        is_paid = (entry.run, entry.release) in self._releases
        return reserved, charged if is_paid else charged + steps

    def _require_room(self, run: str, wanted: _Steps) -> None:
        if self._limit is None:
            return
        total = self._epsilon((self._committed() | {run: wanted}).values())
        if not total <= self._limit:
            raise OverBudget(
                f"it would bring epsilon to {total:.4g}, over the privacy_limit: {self.balance()}"
            )

    def _committed(self) -> dict[str, _Steps]:
        return {run: held | self._charged[run] for run, held in self._reserved.items()}

    def _epsilon(self, runs: Iterable[_Steps]) -> float:
        if not (charges := [charge for run in runs for charge in _charges_for(run)]):
            return 0.0
        assert self._delta
        return epsilon(charges, self._delta)

    def _key(self, number: int) -> str:
        return f"{self._prefix}/{number:09}.json"

    def _catch_up(self) -> None:
        listed = obstore.list(self._store, self._prefix, offset=self._key(self._length)).collect()
        names = (Path(each["path"]).stem for each in listed)
        # By number, since a listing may miss an entry that was made while it ran.
        for number in range(
            self._length + 1, 1 + max(map(int, filter(str.isdigit, names)), default=0)
        ):
            try:
                entry = _Entry.read(number, read(self._store, self._key(number)))
            except (FileNotFoundError, ValueError):
                raise DamagedLedger(
                    f"entry {number} of the privacy ledger is missing or damaged; "
                    "restore it from a backup"
                ) from None
            if entry.kind == "seal":
                raise DamagedLedger("a restore sealed the privacy ledger, as it had lost entries")
            self._reserved[entry.run], self._charged[entry.run] = self._after(entry)
            self._releases.add((entry.run, entry.release))
            # A dataset that shrinks must not loosen the guarantee that was given before.
            self._delta = min(filter(None, (self._delta, entry.delta)), default=None)
            self._length = number
