"""Finding a dataset by its identifier or name, among uploads and at private sites."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedq._api.data import site_identifier
from fedq._api.job import as_written
from fedq._api.references import Reference, reference_to, stored
from fedq._api.run import list_all
from fedq._api.service_client import ServiceClient, made
from fedq_common.errors import InvalidInput, NotFound
from fedq_protos import service as calls
from fedq_protos.job import DataSettings
from fedq_protos.service import DatasetInfo
from fedq_protos.settings import unknown


def site_datasets(service: ServiceClient) -> list[Reference]:
    holders: dict[str, list[str]] = {}
    for site, names in sorted(service.call(calls.ListOffers(), calls.Offers).by_site.items()):
        for name in names:
            holders.setdefault(name, []).append(site)
    return [
        Reference(site_identifier(name, sites), name, meta={"sites": sites})
        for name, sites in sorted(holders.items())
    ]


def identified(service: ServiceClient, key: str) -> str:
    """The identifier of the dataset that has this identifier or name."""
    uploads: list[DatasetInfo] = list_all(service, "datasets")
    if "@" in key or key in {info.identifier for info in uploads}:
        return key
    # Anybody can upload under any name, so an upload must never hide a private dataset.
    known = [*(reference_to(info) for info in uploads if not info.whole), *site_datasets(service)]
    matches = [each.identifier for each in known if each.name == key]
    if not matches:
        raise NotFound(unknown("dataset", key, {each.name for each in known}))
    if len(matches) > 1:
        raise InvalidInput(
            f"{len(matches)} datasets are named {key!r}; "
            f"give one of these identifiers: {', '.join(matches[-10:])}"
        )
    return matches[0]


def origin_of(
    service: ServiceClient,
    identifier: str,
    sites: Sequence[str] | None,
    reading: Mapping[str, Any] | None,
) -> DatasetInfo | DataSettings:
    """With `sites`, a private dataset's bare name will do."""
    name, _, listed = identifier.partition("@")
    if sites is None and not listed:
        if dict(reading or {}).keys() - {"collate"}:
            raise InvalidInput("reading is for a private dataset, and this one was uploaded")
        call = calls.Describe(kind="dataset", identifier=stored(identifier, "dataset"))
        return service.call(call, DatasetInfo)
    chosen = [sites] if isinstance(sites, str) else sites
    if not (holders := listed.split(",") if chosen is None else list(chosen)):
        raise InvalidInput("sites must name at least one site")
    return made(DataSettings, **as_written(reading or {}), dataset=name, sites=holders)
