"""What the service learns from workers: who is there, what they allow and what data they have."""

import asyncio
import secrets
import shutil
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from fedq_common.concurrency import in_thread, task_group
from fedq_common.errors import InvalidInput, Unreachable
from fedq_common.transport.interface import CoordinatorLink, InboxMessage, LinkLost, Transport
from fedq_common.transport.reconnect import unreachable
from fedq_coordinator.admission import survey
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.dispatch.leases import Timeouts
from fedq_coordinator.monitoring.monitor import Monitor
from fedq_coordinator.monitoring.reporter import RunReporter
from fedq_coordinator.service.callers import Caller
from fedq_coordinator.service.folders import Folders
from fedq_coordinator.service.plans import check_sites
from fedq_coordinator.service.runs import RunSupervisor
from fedq_coordinator.service.served_sites import ServedSites
from fedq_protos import service as calls
from fedq_protos.names import POOL
from fedq_protos.reports import Claim, ClaimReply
from fedq_protos.service import SiteInfo, WorkerInfo
from fedq_protos.surveys import Survey, SurveyOutcome
from fedq_protos.wire import BadMessage, decode, encode

# Less than a worker waits for the answer to its claim.
_LISTING_SECONDS = 3
_OFFER_SECONDS = 5
_BARE_QUESTION = Survey(
    id="survey", inbox="survey", run="survey", round=0, needs=["survey"], stall_timeout=60
)


class Sites:
    """Asks through inboxes that last for one question. A crash loses only remembered answers."""

    def __init__(
        self,
        served: ServedSites,
        folders: Folders,
        transport: Transport,
        runs: RunSupervisor,
        monitor: Monitor,
    ) -> None:
        self._served, self._folders = served, folders
        self._transport, self._runs, self._monitor = transport, runs, monitor
        self._offers: dict[str, list[str]] = {}
        self._one_listing = asyncio.Lock()

    @property
    def private(self) -> list[str]:
        return self._served.names

    async def answer(self, caller: Caller, call: calls.AskSites) -> calls.Answers:
        questions = dict.fromkeys(call.sites, call.question)
        return calls.Answers(by_site=await self.ask(caller, questions, call.deadline))

    async def ask(
        self, caller: Caller, questions: Mapping[str, Survey], deadline: float | None
    ) -> dict[str, SurveyOutcome]:
        check_sites(questions, self.private)
        async with self._dispatcher(list(questions)) as dispatcher:
            caller.obstacle, caller.awaits_sites = dispatcher.progress.obstacle, True
            answers = await survey.ask_sites(dispatcher, questions, deadline)
        await caller.is_listening.wait()  # Nothing may start for one who has stopped waiting.
        caller.obstacle, caller.awaits_sites = lambda: None, False
        return answers

    async def list_offers(self, _caller: Caller, _call: calls.ListOffers) -> calls.Offers:
        """For a site whose workers are busy, what it last answered. Nothing for one without any."""

        async def refresh(site: str) -> None:
            with suppress(TimeoutError, InvalidInput):
                async with self._dispatcher([site]) as dispatcher, asyncio.timeout(_OFFER_SECONDS):
                    answers = await survey.ask_sites(dispatcher, {site: _BARE_QUESTION})
                    self._offers[site] = answers[site].datasets

        async with self._link(private := self.private) as (link, _):
            served = [site for site in private if (await link.queue_stats(site)).workers]
        async with task_group() as asking:
            for site in served:
                asking.create_task(refresh(site))
        return calls.Offers(by_site={site: self._offers.get(site, []) for site in served})

    async def list_workers(self, _caller: Caller, _call: calls.ListWorkers) -> calls.WorkerList:
        return calls.WorkerList(sites=await self.workers_at([POOL, *self.private]))

    async def workers_at(self, sites: list[str]) -> list[SiteInfo]:
        """Each idle worker takes one empty task, and so reveals itself by its claim. None is
        answered until all have come, or the quickest worker would take them all.
        """
        async with self._one_listing, self._link(sites) as (link, inbox):
            counts = {site: await link.queue_stats(site) for site in sites}
            present = {site: self._busy(site) for site in counts}
            for site, queue_stats in counts.items():
                task = _BARE_QUESTION.model_copy(update={"inbox": inbox, "site": site})
                for _ in range(queue_stats.workers - len(present[site])):
                    await link.send_task(site, encode(task))
            claims: list[InboxMessage] = []
            with suppress(TimeoutError):
                async with asyncio.timeout(_LISTING_SECONDS):
                    while any(len(present[site]) < its.workers for site, its in counts.items()):
                        claims.append(message := await link.receive())
                        await message.ack()
                        with suppress(BadMessage):
                            claim = decode(message.body, Claim)
                            present[message.site][claim.worker] = WorkerInfo(
                                identifier=claim.worker, environment=claim.environment, busy=False
                            )
                        present = {site: its | self._busy(site) for site, its in present.items()}
            # First, or a freed worker would claim a spare task and wait for an answer in vain.
            await link.delete_inbox()
            for message in claims:
                await message.reply(encode(ClaimReply(proceed=False)))
        return [
            SiteInfo(
                name=site,
                queued=queue_stats.queued,
                connected=queue_stats.workers,
                workers=list((present[site] | self._busy(site)).values()),
            )
            for site, queue_stats in counts.items()
        ]

    def _busy(self, site: str) -> dict[str, WorkerInfo]:
        return {
            worker: WorkerInfo(identifier=worker, environment=environment, busy=True)
            for live in self._runs.live.values()
            if live.dispatcher
            for worker, environment in live.dispatcher.progress.busy_workers(site).items()
        }

    @asynccontextmanager
    async def _link(self, sites: list[str]) -> AsyncIterator[tuple[CoordinatorLink, str]]:
        inbox = f"workers-{secrets.token_hex(8)}"
        try:
            link = await self._transport.coordinator_link(inbox, sites)
            try:
                yield link, inbox
                await link.delete_inbox()
            finally:
                await link.close()
        except LinkLost as error:
            raise Unreachable(unreachable(self._transport.address, error)) from error

    @asynccontextmanager
    async def _dispatcher(self, sites: list[str]) -> AsyncIterator[Dispatcher]:
        inbox = f"one-off-{secrets.token_hex(8)}"
        (folder := self._folders.one_off / inbox).mkdir()
        try:
            reporter = RunReporter(self._monitor)
            yield Dispatcher(self._transport, inbox, sites, folder, Timeouts(), reporter=reporter)
        finally:
            await in_thread(shutil.rmtree, folder)
