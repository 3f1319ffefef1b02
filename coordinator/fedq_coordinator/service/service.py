"""The service: which part answers which call, and how it starts."""

import asyncio
import sqlite3
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import structlog

from fedq_common.concurrency import in_thread, task_group
from fedq_common.errors import InvalidInput
from fedq_common.transport.interface import AlreadyServed, ServiceLink, Transport
from fedq_common.transport.reconnect import Reconnector
from fedq_coordinator.dispatch.dispatcher import inbox_of
from fedq_coordinator.monitoring.monitor import Monitor
from fedq_coordinator.service import worker_counts
from fedq_coordinator.service.budgets import Budgets
from fedq_coordinator.service.callers import Caller
from fedq_coordinator.service.catalog import Catalog, DatasetEntry, ModelEntry, open_catalog
from fedq_coordinator.service.deletion import Deletion
from fedq_coordinator.service.exports import Exports
from fedq_coordinator.service.folders import Folders
from fedq_coordinator.service.launches import Launches
from fedq_coordinator.service.rpc import Handler, RpcServer
from fedq_coordinator.service.runs import RunSupervisor
from fedq_coordinator.service.served_sites import ServedSites
from fedq_coordinator.service.sites import Sites
from fedq_coordinator.service.status_source import ServiceStatusSource
from fedq_coordinator.service.transfers import Transfers
from fedq_coordinator.service.uploads import Uploads
from fedq_protos import service as calls

log = structlog.get_logger()

_SWEEP_SECONDS = 30
# The broker needs a moment to notice that the service before this one was killed.
_RIVAL_SECONDS = 2


@dataclass(frozen=True)
class ServiceSettings:
    state: Path
    admins: frozenset[str] = frozenset()
    # The private sites that runs may use, besides those that `fedq site add` announces.
    sites: tuple[str, ...] = ()
    pool_trusts: bool = False


async def serve(
    transport: Transport, settings: ServiceSettings, monitor: Monitor | None = None
) -> None:
    """Until cancelled. Runs that have not ended by then go on at the next start."""
    with ExitStack() as files:
        try:
            catalog = await in_thread(lambda: files.enter_context(open_catalog(settings.state)))
            folders = Folders(settings.state)
            await in_thread(folders.keep_only, catalog)
        except (OSError, sqlite3.OperationalError) as error:
            raise InvalidInput(f"cannot use {settings.state}: {error}") from error
        async with task_group() as background:
            await Service(
                transport, settings, catalog, folders, background, monitor or Monitor()
            ).serve()


class Service:
    """Connects the parts, and holds the link to the broker. All that lasts is in the catalog."""

    def __init__(
        self,
        transport: Transport,
        settings: ServiceSettings,
        catalog: Catalog,
        folders: Folders,
        background: asyncio.TaskGroup,
        monitor: Monitor,
    ) -> None:
        self._transport, self._settings, self._catalog = transport, settings, catalog
        self._monitor, self._reconnector = monitor, Reconnector(transport.address, self._connect)
        self._has_served = self.has_started = self._is_connected = False
        self._background = background
        self._rival_since: float | None = None
        budgets = Budgets(catalog, folders)
        runs = self.runs = RunSupervisor(catalog, folders, budgets, transport, background, monitor)
        transfers = self._transfers = Transfers(catalog, folders)
        uploads = Uploads(catalog, folders, transfers, budgets)
        exports = Exports(catalog, folders, transfers, runs, budgets)
        self._served = ServedSites(settings.sites, settings.state, monitor)
        sites = self._sites = Sites(self._served, folders, transport, runs, monitor)
        launches = Launches(
            catalog, folders, transfers, runs, exports, budgets, sites, trusted=settings.pool_trusts
        )
        self._status_source = monitor.source = ServiceStatusSource(
            catalog, folders, budgets, runs, monitor.incidents, self
        )
        handlers: dict[type[calls.Call], Handler] = {
            calls.Hello: self._welcome,
            calls.Describe: self._describe,
            calls.Offer: transfers.offer,
            calls.Put: transfers.put,
            calls.Get: transfers.get,
            calls.EndTransfer: transfers.end,
            calls.KeepTensor: uploads.keep_tensor,
            calls.KeepDataset: uploads.keep_dataset,
            calls.KeepModel: uploads.keep_model,
            calls.AddToModel: uploads.add_to_model,
            calls.Convert: uploads.convert,
            calls.Join: uploads.join,
            calls.Federate: uploads.federate,
            calls.FindTestSet: uploads.find_test_set,
            calls.Delete: Deletion(catalog, folders, runs).delete,
            calls.StartTraining: launches.train,
            calls.StartInference: launches.infer,
            calls.Resume: launches.resume,
            calls.ResumeChanged: launches.resume,
            calls.Stop: runs.stop,
            calls.ListAll: exports.list_all,
            calls.AskBudget: exports.budget,
            calls.GetStatus: exports.get_status,
            calls.Export: exports.export,
            calls.AskSites: sites.answer,
            calls.ListOffers: sites.list_offers,
            calls.ListWorkers: partial(worker_counts.list_workers, monitor.roster, sites),
        }
        self._rpc = RpcServer(handlers, catalog, settings.admins, background)

    async def serve(self) -> NoReturn:
        monitor, inbox = self._monitor, inbox_of("census", self._settings.state)
        await self._status_source.recall()
        async with task_group() as duties:
            duties.create_task(self._sweep())
            duties.create_task(worker_counts.count_workers(monitor, self._transport, inbox))
            duties.create_task(worker_counts.name_idle_workers(monitor, self._sites))
            duties.create_task(self._status_source.keep_balances(monitor.wants_balances))
            await self._reconnector.forever(self._use)

    def why_unready(self) -> str | None:
        return None if self._is_connected else self._reconnector.outage or "connecting"

    def waiting_callers(self) -> list[Caller]:
        return self._rpc.waiting_callers()

    async def _connect(self) -> ServiceLink:
        try:
            return await self._transport.service_link()
        except AlreadyServed as error:
            # Later on the rival may be our own cut connection, which the broker will give up on.
            self._rival_since = self._rival_since or time.monotonic()
            if self._has_served or time.monotonic() - self._rival_since < _RIVAL_SECONDS:
                raise
            raise InvalidInput(
                f"another service is running at {self._transport.address}; "
                "stop it, or give this one a virtual host of its own"
            ) from error

    async def _use(self, link: ServiceLink) -> NoReturn:
        if not self._has_served:
            self._has_served = True
            await self._served.start_following(self._transport, self._background)
            await self.runs.take_up()
            log.info("service ready", state=str(self._settings.state), runs=len(self.runs.live))
        self._is_connected = self.has_started = True
        try:
            await self._rpc.serve(link)
        finally:
            self._is_connected = False

    async def _sweep(self) -> NoReturn:
        while True:
            self._rpc.forget_forsaken()
            await in_thread(self._transfers.remove_abandoned)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _welcome(self, caller: Caller, _call: calls.Hello) -> calls.Welcome:
        sites, trusts = self._served.names, self._settings.pool_trusts
        return calls.Welcome(user=caller.user, sites=sites, pool_trusts=trusts)

    async def _describe(self, _caller: Caller, call: calls.Describe) -> calls.Info:
        if call.kind == "dataset":
            return self._catalog.get(DatasetEntry, call.identifier).info
        return self._catalog.get(ModelEntry, call.identifier).info
