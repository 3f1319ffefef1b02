"""Taking tasks from a site's queue, one at a time, for as long as the process lives."""

import asyncio
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NoReturn

import structlog
from cachetools import TTLCache

from fedq_common.audit import LedgerState
from fedq_common.blob_files import empty
from fedq_common.concurrency import in_thread, race, within
from fedq_common.errors import InvalidInput
from fedq_common.files import scratch_folder
from fedq_common.transport.interface import (
    Delivery,
    Gone,
    InboxFull,
    LinkLost,
    Transport,
    WorkerLink,
)
from fedq_common.transport.reconnect import Reconnector, until_lost
from fedq_protos.names import MAX_WORKER_NAME, Blob, worker_name
from fedq_protos.reports import Claim, Failed, Outcome, ReceiptOutcome, Result, TrainOutcome
from fedq_protos.secure_steps import SecureStep
from fedq_protos.site import Site
from fedq_protos.surveys import Survey
from fedq_protos.tasks import Enclosure, Initialize, Task, TaskHeader
from fedq_protos.wire import BadMessage, decode, peek
from fedq_worker.blob_cache import BlobCache, Fetcher
from fedq_worker.blob_store import BlobStoreAccess
from fedq_worker.shortcuts import Shortcuts
from fedq_worker.site import policy
from fedq_worker.site.audit import event_of
from fedq_worker.site.egress import fetching_state_here, keep_at_site
from fedq_worker.site.store import STORE_FAILED, SiteStore, StoreError
from fedq_worker.stats import StatsRecorder, WorkerStats
from fedq_worker.supervisor import Supervisor
from fedq_worker.task_session import Dropped, TaskSession, Unanswered
from fedq_worker.tiers import highest_tier
from fedq_worker.trainer_protocol import AnyRequest, Setup, StoreAddress
from fedq_worker.transfers import Download, LinkQuality, Reporting

log = structlog.get_logger()

_HAND_BACK_SECONDS = 2
# Long enough to drop every task that a silent coordinator has left in the queue.
_SILENT_SECONDS = 3
# With a claim, all that may leave a site without an entry in its audit log.
_UNAUDITED = Failed(reason=STORE_FAILED, cause="refusal")


@dataclass(frozen=True)
class WorkerSettings:
    device: str = "auto"
    site: Site = field(default_factory=Site)
    # Given a run's id, whether the site's rules on code are lifted for it.
    trusts: Callable[[str], bool] = lambda run: False
    import_folders: tuple[str, ...] = ()
    cache_bytes: int = 4 * 2**30
    grace_seconds: float = 25
    log_level: str = "info"
    # Train in a thread of this process. Only one such worker may share torch's global state, and
    # only on the CPU: an error on a GPU can end the whole process.
    in_process: bool = False
    # Clients that train side by side on a GPU. None for as many as fit.
    lanes: int | None = None
    # Whether a GPU may replay its steps as graphs.
    capture: bool = True
    # What the coordinator's page and log call it. None for the default of `name_for`.
    name: str | None = None


def name_for(site: Site, given: str | None) -> str | None:
    """By default the host's name, unless that would leave a private site."""
    if given is None:
        return None if site.holds_own_data else socket.gethostname()[:MAX_WORKER_NAME] or None
    try:
        return worker_name(given)
    except ValueError as error:
        raise InvalidInput(f"{error}, not {given!r:.120}") from None


class Worker:
    """Owns a link, a trainer and a scratch folder. Killing it loses only the task under way."""

    def __init__(self, transport: Transport, settings: WorkerSettings) -> None:
        self.id = secrets.token_hex(6)
        self.name = name_for(settings.site, settings.name)
        self.warm = asyncio.Event()
        self._settings, self._blob_store = settings, transport.blob_store
        self._shard_finders = transport.shard_finders
        site = settings.site
        self._store = SiteStore(site) if site.holds_own_data else None
        self._reconnector = Reconnector(
            transport.address, partial(transport.worker_link, site.name)
        )
        self._link: WorkerLink | None = None
        self._linked = asyncio.Event()
        self._session: TaskSession | None = None
        self._quality = LinkQuality()
        self._silent_inboxes = TTLCache[str, None](64, _SILENT_SECONDS, time.monotonic)
        self._draining = asyncio.Event()
        self._out_of_grace = asyncio.Event()
        self._recorder = StatsRecorder(site.name)

    def stats(self) -> WorkerStats:
        memory = self._trainer.memory if self.warm.is_set() else None
        return self._recorder.stats(self._why_unready(), memory)

    def _why_unready(self) -> str | None:
        if self._draining.is_set():
            return "draining"
        if not self._linked.is_set():
            return self._reconnector.outage or "connecting"
        return None if self.warm.is_set() and self._trainer.is_warm else "the trainer is starting"

    def drain(self) -> None:
        """Make `serve` return after the current task or its grace period; called twice, now."""
        (self._out_of_grace if self._draining.is_set() else self._draining).set()

    async def serve(self) -> None:
        settings = self._settings
        if self._store and settings.site.needs_conditional_writes:
            await self._store.require_fit_for_a_ledger()
        with (
            scratch_folder("fedq-worker-") as scratch,
            structlog.contextvars.bound_contextvars(worker=self.id, worker_name=self.name),
        ):
            self._setup = Setup(
                device=settings.device,
                lanes=settings.lanes,
                tier=highest_tier(capture=settings.capture, lanes=settings.lanes),
                store=StoreAddress.of(settings.site) if self._store else None,
                site=settings.site.name,
                key=settings.site.key,
                secure_aggregation=settings.site.secure_aggregation,
                policy=settings.site.policy,
                datasets=settings.site.datasets,
                import_folders=list(settings.import_folders),
                cache_bytes=settings.cache_bytes,
                scratch=str(scratch),
                log_level=settings.log_level,
            )
            self._trainer = Supervisor(self._setup, in_process=settings.in_process)
            self._blob_cache = BlobCache(self._setup, self._trainer.rebuild)
            try:
                await race(self._reconnector.forever(self._hold), self._work(), self._leave())
            finally:
                await self._trainer.stop()

    async def _hold(self, link: WorkerLink) -> NoReturn:
        self._link = link
        self._linked.set()
        try:
            await until_lost(link)
        finally:
            self._linked.clear()
            self._quality.lost()

    async def _current_link(self) -> WorkerLink:
        await self._linked.wait()
        assert self._link
        return self._link

    async def _work(self) -> None:
        found = await self._trainer.ready()
        log.info("ready", site=self._settings.site.name, device=found.device, tier=found.tier)
        self.warm.set()
        while not self._draining.is_set():
            await self._trainer.ready()
            link = await self._current_link()
            try:
                delivery = await link.next_task()
                await self._handle(delivery, link)
                await delivery.ack()
            except LinkLost:
                await asyncio.sleep(0.1)  # Lets `_hold` notice too.

    async def _leave(self) -> None:
        await self._draining.wait()
        if self._session:
            log.info("finishing the current task", grace_seconds=self._settings.grace_seconds)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.grace_seconds):
                    await self._out_of_grace.wait()
        if self._session and self._link:
            log.info("handing the task back")
            with suppress(LinkLost, Gone, InboxFull, TimeoutError):
                await within(_HAND_BACK_SECONDS, self._session.hand_back(self._link))

    async def _handle(self, delivery: Delivery, link: WorkerLink) -> None:
        try:
            header = peek(delivery.body, TaskHeader)
        except BadMessage as error:
            log.warning("unreadable task dropped", reason=str(error))
            return
        if header.inbox in self._silent_inboxes:
            log.info("task dropped", task=header.id, reason="its coordinator is silent")
            return
        try:
            task = decode(delivery.body, Task, Survey, SecureStep)
            assert isinstance(task, AnyRequest)
            enclosure = peek(delivery.body, Enclosure)
        except BadMessage as error:
            self._session = session = TaskSession(header, self.id, link, self._current_link)
            refusal = Failed(reason=f"this worker cannot read the task: {error}", cause="refusal")
            with (
                structlog.contextvars.bound_contextvars(task=header.id),
                self._recorder.entry_for(header),
                suppress(Dropped),
            ):
                await self._report(session, BlobStoreAccess(), refusal)
        else:
            self._session = session = TaskSession(task, self.id, link, self._current_link)
            with (
                structlog.contextvars.bound_contextvars(**task.log_fields()),
                self._recorder.entry_for(task),
            ):
                await self._attempt(task, enclosure, session, redelivered=delivery.redelivered)
        finally:
            self._session = None

    async def _attempt(
        self, task: AnyRequest, enclosure: Enclosure, session: TaskSession, *, redelivered: bool
    ) -> None:
        try:
            claim = Claim(
                task=task.id,
                worker=self.id,
                redelivered=redelivered,
                environment=(await self._trainer.ready()).model_copy(update={"name": self.name}),
                takes=self._quality.down.enclosable,
            )
            is_audited = await self._audit(session, claim)
            # An audit log names the hash of each message, so there they go one by one.
            session.intend(claim, may_enclose=enclosure.may_start and not self._store)
            if redelivered or not enclosure.may_start or self._harms_if_closed(task):
                await session.claimed()
            if not is_audited:
                return await self._report(session, BlobStoreAccess(), _UNAUDITED)
            log.info("task started", kind=task.kind)
            await race(self._perform(task, enclosure, session), session.keep_alive())
        except Dropped as why:
            log.info("task dropped", reason=str(why))
            self._recorder.count("dropped")
            if isinstance(why, Unanswered):
                self._silent_inboxes[task.inbox] = None

    def _harms_if_closed(self, task: AnyRequest) -> bool:
        """Whether it may spend the site's budget, use its keys or delete its clients' state."""
        if not self._store:
            return False
        if not isinstance(task, Task) or self._settings.site.key:
            return True
        return task.uses_dp or bool(task.work.states())

    async def _perform(self, task: AnyRequest, enclosure: Enclosure, session: TaskSession) -> None:
        blob_store = BlobStoreAccess(self._blob_store, task.inbox)
        shortcuts = Shortcuts(task, enclosure, (self._shard_finders or {}).get(task.inbox))

        async def fetch(blob: Blob, path: Path) -> None:
            if not await shortcuts.bring(blob, path):
                await Download(session, self._quality, blob_store, blob, path).complete()

        report = partial(self._report, session, blob_store)
        site = self._settings.site
        trusted = self._settings.trusts(task.run)
        if isinstance(task, Task) and (reason := policy.refusal(task, site, trusted=trusted)):
            return await report(Failed(reason=reason, cause="refusal"))
        produced: Outcome | None = None
        try:
            outcome = produced = await self._produce(task, fetch)
            if self._store and isinstance(task, Task):
                outcome = await keep_at_site(self._store, task, produced, self._setup.outbox)
        except StoreError as error:
            log.warning("the state store failed", reason=str(error.__cause__ or error))
            outcome = Failed(reason=f"site {site.name}: {error}", cause="refusal")
        except OSError as error:
            outcome = Failed(reason=f"the worker could not store a blob: {error}", cause="refusal")
        await report(outcome, self._trainer.ledger if produced else None)
        if isinstance(task, Task) and isinstance(produced, TrainOutcome | ReceiptOutcome):
            await self._blob_cache.keep_states(task, produced)
        return await in_thread(empty, self._setup.outbox)

    async def _produce(self, task: AnyRequest, fetch: Fetcher) -> Outcome:
        if self._store and isinstance(task, Task):
            fetch = fetching_state_here(self._store, task, fetch)
            if self._settings.site.secure_aggregation:
                await self._guard_masks(self._store, task)
        with self._recorder.timing("download"):
            await self._blob_cache.gather(task, fetch)
        with self._recorder.timing("compute"):
            return await self._trainer.perform(task)

    async def _guard_masks(self, store: SiteStore, task: Task) -> None:
        # The cache also holds what the coordinator has sent, and each site may be sent its own.
        for client, blob in task.work.states().items():
            await store.require_state(task.run, client, blob)
        if isinstance(task.work, Initialize):  # A client's module may hold what it last trained.
            await self._trainer.stop()
            await self._trainer.ready()

    async def _audit(
        self, session: TaskSession, report: Claim | Result, ledger: LedgerState | None = None
    ) -> bool:
        """Whether the report may leave."""
        try:
            if self._store:
                await self._store.audit(partial(event_of, session.header, report, ledger))
        except StoreError as error:
            log.warning("the audit log failed", reason=str(error.__cause__ or error))
            return False
        return True

    async def _report(
        self,
        session: TaskSession,
        blob_store: BlobStoreAccess,
        outcome: Outcome,
        ledger: LedgerState | None = None,
    ) -> None:
        result = Result(task=session.task, worker=self.id, outcome=outcome)
        if not await self._audit(session, result, ledger):
            result = result.model_copy(update={"outcome": (outcome := _UNAUDITED)})
        if isinstance(outcome, Failed):
            log.warning("task failed", reason=outcome.reason)
        self._recorder.count(outcome.cause if isinstance(outcome, Failed) else "done")
        with self._recorder.timing("upload"):
            await Reporting(session, self._quality.up, blob_store, self._setup.outbox).send(result)
        log.debug("result sent")
