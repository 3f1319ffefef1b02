"""The coordinator's side of secure aggregation: join, mask, seal and open.

fedq_common/secure has the protocol, and all that the sites check.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import structlog
from pydantic import BaseModel, TypeAdapter

from fedq_common.concurrency import in_thread
from fedq_common.errors import RunFailed
from fedq_common.secure.charter import context_of, too_few
from fedq_common.secure.encoding import Segment, UploadLayout
from fedq_common.secure.opening import OpenedSum
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.dispatch.one_off import perform_each
from fedq_coordinator.dispatch.waiting import require_all, wait_for_sites
from fedq_protos.job import RoundSettings
from fedq_protos.names import Blob
from fedq_protos.reports import (
    Failed,
    JoinOutcome,
    MaskOutcome,
    OpenOutcome,
    ReceiptOutcome,
    Result,
)
from fedq_protos.secure import ABILITY, Charter, Cohort, Purpose, SignedKey, Slot
from fedq_protos.secure_steps import Join, Mask, Open, SecureStep

log = structlog.get_logger()

_KEYS = TypeAdapter(dict[str, SignedKey])


class Seals(Protocol):
    """What must outlast a crash, by name."""

    def seal_of(self, name: str) -> str | None: ...

    def seal(self, name: str, content: str) -> None: ...


class Gathered(BaseModel):
    """The receipts of the sites that have finished, and why each other site has not."""

    outcomes: list[ReceiptOutcome]
    lost: dict[str, str]

    def without(self, lost: Mapping[str, str]) -> "Gathered":
        outcomes = [each for each in self.outcomes if each.receipt.site not in lost]
        return Gathered(outcomes=outcomes, lost={**self.lost, **lost})

    @property
    def examples(self) -> int:
        return sum(each.receipt.examples for each in self.outcomes)


class _Sealed(BaseModel):
    round: int
    gathered: Gathered


class SummedTensors(NamedTuple):
    """Of a sum that has more than figures."""

    weights: Blob
    segments: Sequence[Segment]


class SecureSums:
    """A crash loses nothing that is spooled, and a cohort that is sealed is never changed."""

    def __init__(
        self,
        run: str,
        charter: Charter,
        dispatcher: Dispatcher,
        seals: Seals,
        settings: RoundSettings,
        can_do_without: Callable[[set[str]], bool] = lambda sites: False,
    ) -> None:
        self.charter, self._dispatcher, self._seals = charter, dispatcher, seals
        self._settings, self._can_do_without = settings, can_do_without
        self._run, self._joining = run, asyncio.Lock()

    async def sum(
        self,
        number: int,
        purpose: Purpose,
        gather: Callable[[], Awaitable[Gathered]],
        tensors: SummedTensors | None = None,
    ) -> tuple[Gathered, OpenedSum]:
        """`gather` has the sites compute, unless this slot's cohort is sealed already."""
        slot, keys = Slot(run=self.charter.run, round=number, purpose=purpose), await self._keys()
        stored = self._seals.seal_of(purpose)
        sealed = _Sealed.model_validate_json(stored) if stored else None
        sealed = sealed if sealed and sealed.round == number else None
        gathered = sealed.gathered if sealed else await gather()
        try:
            while True:
                receipts = [each.receipt for each in gathered.outcomes]
                cohort = Cohort(charter=self.charter, keys=keys, slot=slot, receipts=receipts)
                if not sealed:
                    self._require_enough(cohort, gathered.lost)
                layout = UploadLayout(tensors.segments if tensors else [], cohort)
                uploads, lost = await self._mask(cohort, layout, tensors, is_sealed=bool(sealed))
                if not lost:
                    break
                if sealed:
                    raise RunFailed(f"its cohort is sealed, and cannot do without{_listed(lost)}")
                log.warning("masking again without a site", round=number, sites=lost)
                gathered = gathered.without(lost)
            if not sealed:
                content = _Sealed(round=number, gathered=gathered).model_dump_json()
                await in_thread(self._seals.seal, purpose, content)
            paths = [self._dispatcher.spool.path(r, o.masked.id) for r, o in uploads.values()]
            shares = await self._open(cohort, {k: o.envelopes for k, (_, o) in uploads.items()})
            return gathered, await in_thread(OpenedSum, cohort, layout, paths, shares)
        except RunFailed as error:
            raise RunFailed(f"the {purpose} sum of round {number} failed: {error}") from None

    async def _keys(self) -> dict[str, SignedKey]:
        async with self._joining:
            if stored := self._seals.seal_of("keys"):
                return _KEYS.validate_json(stored)
            sites, deadline = self.charter.sites, self._settings.deadline
            joins = [self._task(site, 0, Join(charter=self.charter), "") for site in sites]
            keys = {
                task.site: result.outcome.key
                for task, result in await perform_each(self._dispatcher, joins, deadline)
                if isinstance(result.outcome, JoinOutcome)
            }
            require_all(sites, keys, deadline)
            await in_thread(self._seals.seal, "keys", _KEYS.dump_json(keys).decode())
            return keys

    def _require_enough(self, cohort: Cohort, lost: Mapping[str, str]) -> None:
        if shortfall := too_few(self.charter, cohort.receipts):
            raise RunFailed(f"{shortfall}{_listed(lost)}")
        if lost and not self._can_do_without(set(lost)):
            raise RunFailed(f"the other sites do not make up round.min_clients{_listed(lost)}")

    async def _mask(
        self,
        cohort: Cohort,
        layout: UploadLayout,
        tensors: SummedTensors | None,
        *,
        is_sealed: bool,
    ) -> tuple[dict[str, tuple[Result, MaskOutcome]], dict[str, str]]:
        """Each member's upload, or why there is none."""
        step = Mask(cohort=cohort, weights=tensors and tensors.weights, upload_bytes=layout.size)
        uploads, lost = {}, {}

        def can_do_without(sites: set[str]) -> bool:
            left = (each for each in cohort.receipts if each.site not in sites)
            away = self.charter.sites.keys() - cohort.members
            is_enough = self._can_do_without(sites | away) and not too_few(self.charter, left)
            return is_enough and not is_sealed

        work = [(site, self._perform(site, step)) for site in cohort.members]
        done = await wait_for_sites(self._dispatcher, work, self._settings.deadline, can_do_without)
        for site, result in done.results:
            if (
                isinstance(outcome := result.outcome, MaskOutcome)
                and outcome.masked.blob.size == layout.size
                and outcome.envelopes.keys() == self.charter.sites.keys()
            ):
                uploads[site] = result, outcome
            else:
                await in_thread(self._dispatcher.spool.discard, result)
                lost[site] = _why(result, "its masked upload does not fit")
        return uploads, lost | dict.fromkeys(done.missing, self.late)

    async def _open(
        self, cohort: Cohort, envelopes: Mapping[str, Mapping[str, str]]
    ) -> dict[str, dict[str, str]]:
        """The shares of the first quorum to answer."""

        def shares_in(results: list[tuple[str, Result]]) -> dict[str, dict[str, str]]:
            return {
                site: result.outcome.shares
                for site, result in results
                if isinstance(result.outcome, OpenOutcome)
                and result.outcome.shares.keys() == envelopes.keys()
            }

        def is_enough(results: list[tuple[str, Result]]) -> bool:
            return len(shares_in(results)) >= self.charter.quorum

        work = [
            (
                site,
                self._perform(
                    site, Open(cohort=cohort, envelopes={k: v[site] for k, v in envelopes.items()})
                ),
            )
            for site in self.charter.sites
        ]
        results, missing = await wait_for_sites(
            self._dispatcher, work, self._settings.deadline, is_enough=is_enough
        )
        shares = shares_in(results)
        if not is_enough(results):
            lost = {k: _why(v, "it gave no shares") for k, v in results if k not in shares}
            lost |= dict.fromkeys(missing, self.late)
            raise RunFailed(f"{self.charter.quorum} sites must open it{_listed(lost)}")
        return shares

    @property
    def late(self) -> str:
        return f"no result within the deadline of {self._settings.deadline or 0:g} s"

    async def _perform(self, site: str, step: Mask | Open) -> tuple[str, Result]:
        task = self._task(site, step.cohort.slot.round, step, context_of(step.cohort))
        return site, await self._dispatcher.perform(task)

    def _task(self, site: str, number: int, step: Join | Mask | Open, context: str) -> SecureStep:
        # Named by its inputs, so that a resumed run finds its result in the spool.
        name = hashlib.sha256(f"{self.charter.run} {site} {context}".encode()).hexdigest()[:12]
        return SecureStep(
            id=f"{step.kind}-{number}-{name}",
            inbox=self._dispatcher.inbox,
            site=site,
            run=self._run,
            round=number,
            needs=[ABILITY],
            stall_timeout=self._settings.stall_timeout,
            step=step,
        )


def _why(result: Result, otherwise: str) -> str:
    return result.outcome.reason if isinstance(result.outcome, Failed) else otherwise


def _listed(lost: Mapping[str, str]) -> str:
    return "".join(f"\n  site {site}: {reason}" for site, reason in sorted(lost.items()))
