"""Where a private site's ledgers stand.

An accountant needs torch and up to seconds. The worker must not import the one, and no task should
wait for the other, so each reckoning is a short process of low priority: this module as a program.
"""

import asyncio
import os
import sys
from contextlib import suppress

import structlog
from obstore.exceptions import BaseError
from pydantic import BaseModel, TypeAdapter

from fedq_common.concurrency import in_thread
from fedq_common.errors import FedqError, one_line
from fedq_common.privacy.ledger import Ledger
from fedq_common.startup import quick_imports
from fedq_protos.privacy import Balance
from fedq_protos.site import Site, SiteDataset
from fedq_worker.site.ledgers import ledger_of
from fedq_worker.site.store import connect
from fedq_worker.trainer_protocol import StoreAddress

log = structlog.get_logger()

_LOOK_SECONDS = 5
_REST_SECONDS = 120
_BALANCES = TypeAdapter(dict[str, Balance])


class _Books(BaseModel):
    store: StoreAddress
    datasets: dict[str, SiteDataset]

    def ledgers(self) -> dict[str, Ledger]:
        store = connect(self.store)
        return {name: ledger_of(store, name, each, None) for name, each in self.datasets.items()}


class Balances:
    def __init__(self, site: Site) -> None:
        self.latest: dict[str, Balance] = {}
        self._books = _Books(store=StoreAddress.of(site), datasets=site.datasets)

    async def keep_current(self) -> None:
        """Other workers of the site write to the same ledgers, so only the store can tell."""
        while self._books.datasets:
            try:
                await self._follow(await in_thread(self._books.ledgers))
            except (FedqError, BaseError, OSError, ValueError) as error:
                log.warning("cannot read the ledgers", reason=one_line(error))
                self.latest = {}
                await asyncio.sleep(_REST_SECONDS)

    async def _follow(self, ledgers: dict[str, Ledger]) -> None:
        self.latest = {
            name: Balance(limit=each.privacy_limit, delta=None, spent=0, committed=0, open_runs=[])
            for name, each in self._books.datasets.items()
            if not await in_thread(ledgers[name].count_entries)
        }
        reckoned = 0
        while True:
            entries = await in_thread(sum, (each.count_entries() for each in ledgers.values()))
            if entries != reckoned:
                self.latest, reckoned = await self._reckon(), entries
                await asyncio.sleep(_REST_SECONDS)
            await asyncio.sleep(_LOOK_SECONDS)

    async def _reckon(self) -> dict[str, Balance]:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", __name__),
            stdin=pipe,  # Not an argument, since it may hold the store's credentials.
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
        )
        try:
            question = self._books.model_dump_json(exclude_unset=True).encode()
            answer, complaint = await process.communicate(question)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        if process.returncode:
            last_line = complaint.decode(errors="replace").strip().rpartition("\n")[2]
            raise FedqError(last_line or f"exit status {process.returncode}")
        return _BALANCES.validate_json(answer)


if __name__ == "__main__":
    os.nice(10)
    with quick_imports():
        ledgers = _Books.model_validate_json(sys.stdin.buffer.read()).ledgers()
        balances = {name: ledger.balance() for name, ledger in ledgers.items()}
    sys.stdout.buffer.write(_BALANCES.dump_json(balances))
