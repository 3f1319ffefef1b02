"""What the sites of a run agree to, and what each checks before it masks or opens."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping

from fedq_common.errors import InvalidInput
from fedq_common.secure.primitives import DOMAIN
from fedq_common.signing import is_signed
from fedq_protos.canonical import canonical_json
from fedq_protos.secure import Charter, Cohort, Receipt, SecureSettings, SiteLimits, fewest_sites
from fedq_protos.wire import Message


class Violation(InvalidInput):
    """A request that an honest coordinator would not make. Its text depends on no record."""


def quorum_of(sites: int, colluders: int) -> int:
    """Any two quorums have an honest site in common."""
    return (sites + colluders) // 2 + 1


def _least_cohort(limits: SiteLimits | SecureSettings, sites: int) -> int:
    asked = sites if limits.min_sites == "all" else limits.min_sites
    return max(asked, fewest_sites(limits.colluders))


def charter_for(
    run: str, dataset: str | None, sites: dict[str, list[str]], limits: Iterable[SiteLimits]
) -> Charter:
    """With the strictest of the sites' limits."""
    limits, count = list(limits), len(sites)
    return Charter(
        run=run,
        dataset=dataset,
        sites=sites,
        min_sites=max(_least_cohort(each, count) for each in limits),
        quorum=quorum_of(count, max(each.colluders for each in limits)),
    )


def check_charter(charter: Charter, site: str, settings: SecureSettings) -> None:
    count = len(charter.sites)
    if site not in charter.sites:
        raise Violation("the charter does not name this site")
    for peer in sorted(charter.sites.keys() - settings.peers.keys() - {site}):
        raise Violation(f"secure_aggregation.peers has no key for site {peer}")
    if not _least_cohort(settings, count) <= charter.min_sites <= count:
        raise Violation(
            f"the charter allows sums of {charter.min_sites} of its {count} sites, and this site "
            f"needs {_least_cohort(settings, count)} (secure_aggregation.min_sites)"
        )
    if not quorum_of(count, settings.colluders) <= charter.quorum <= count:
        raise Violation(
            f"the charter's quorum of {charter.quorum} does not suit secure_aggregation.colluders"
        )


def _fixed(message: Message) -> str:
    return json.dumps(json.loads(canonical_json(message)), sort_keys=True)


def to_sign(charter: Charter, site: str, key: str) -> bytes:
    return f"{DOMAIN}/join/{site}/{key}/{_fixed(charter)}".encode()


def context_of(cohort: Cohort) -> str:
    """Masks cancel, and envelopes open, only between sites that have found the same one."""
    receipts = sorted(cohort.receipts, key=lambda each: (each.site, each.client))
    return hashlib.sha256(
        _fixed(cohort.model_copy(update={"receipts": receipts})).encode()
    ).hexdigest()


def check_cohort(cohort: Cohort, pinned: Mapping[str, str]) -> None:
    """`pinned` has the public key of each site, with this one's own."""
    charter, receipts = cohort.charter, cohort.receipts
    if cohort.keys.keys() != charter.sites.keys() or not set(cohort.members) <= cohort.keys.keys():
        raise Violation("the cohort's sites are not those of the charter")
    for site, its in cohort.keys.items():
        if not is_signed(
            to_sign(charter, site, its.key), bytes.fromhex(its.signature), pinned[site]
        ):
            raise Violation(
                f"the key of site {site} is not signed with the one that secure_aggregation.peers "
                "has for it"
            )
    if len({(each.site, each.client) for each in receipts}) < len(receipts):
        raise Violation("the cohort has a client twice")
    for site in cohort.members if cohort.slot.purpose == "train" else ():
        if {each.client for each in receipts if each.site == site} != set(charter.sites[site]):
            raise Violation(f"the cohort lacks some of the clients of site {site}")
    if len({each.terms for each in receipts if each.examples}) > 1:
        raise Violation("the cohort's sites were given different models or settings")
    if shortfall := too_few(charter, receipts):
        raise Violation(shortfall)


def too_few(charter: Charter, receipts: Iterable[Receipt]) -> str | None:
    if (count := len({each.site for each in receipts if each.examples})) >= charter.min_sites:
        return None
    return f"a sum needs {charter.min_sites} sites with examples (min_sites), and this has {count}"


def summed_figures(cohort: Cohort) -> dict[str, int]:
    """In order of name. One that too few sites have is left out, as its sum would be theirs."""
    holders = defaultdict[tuple[str, int], set[str]](set)
    for receipt in (each for each in cohort.receipts if each.examples):
        for figure in receipt.figures.items():
            holders[figure].add(receipt.site)
    return dict(sorted(k for k, sites in holders.items() if len(sites) >= cohort.charter.min_sites))


def place_of(site: str, charter: Charter) -> int:
    """Where the polynomials are evaluated for its shares."""
    return 1 + sorted(charter.sites).index(site)
