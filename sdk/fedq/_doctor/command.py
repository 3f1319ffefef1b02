"""Which checks apply to this machine, in what order."""

import json
import sys
from collections.abc import AsyncIterator, Set
from dataclasses import dataclass
from pathlib import Path

from fedq._doctor import machine
from fedq._doctor.broker import examine_broker
from fedq._doctor.findings import Finding, ok, problem
from fedq._doctor.gpu import examine_devices
from fedq._doctor.site import examine_site
from fedq._worker import load_site
from fedq_common.blob_store import open_blob_store
from fedq_common.errors import FedqError, InvalidInput


@dataclass(frozen=True)
class DoctorOptions:
    broker: str | None
    site_file: Path | None
    state: Path | None
    device: str
    blob_store: str | None
    cache_bytes: int
    variables: Set[str]
    capture: bool
    benchmark: bool


async def doctor(options: DoctorOptions, *, as_json: bool) -> None:
    findings = []
    async for finding in _examine(options):
        findings.append(finding)
        if not as_json:
            print(finding, flush=True)
    if as_json:
        print(json.dumps([each._asdict() for each in findings]))
    if problems := [each.subject for each in findings if each.verdict == "problem"]:
        raise FedqError(f"this needs mending: {', '.join(dict.fromkeys(problems))}")


async def _examine(options: DoctorOptions) -> AsyncIterator[Finding]:
    for finding in machine.examine_variables(options.variables):
        yield finding
    site, file = None, options.site_file
    try:
        site = load_site(file) if file else None
    except InvalidInput as error:
        yield problem("site", str(error), "correct that file; its other checks were left out")
    address = options.broker or (site.broker.get_secret_value() if site and site.broker else None)
    if address or site or not file:
        name, coordinating = site.name if site else None, bool(options.state)
        async for finding in examine_broker(address, name, coordinating=coordinating):
            yield finding
    gpus = examine_devices(options.device, capture=options.capture, timed=options.benchmark)
    async for finding in gpus:
        yield finding
    if file and site and site.holds_own_data:
        sys.path[:0] = [str(file.absolute().parent), str(Path.cwd())]
        for finding in examine_site(site, file):
            yield finding
    if options.state:
        yield machine.examine_state(options.state)
    if site or not options.state:
        yield machine.examine_cache(options.cache_bytes)
    if options.blob_store and site and site.holds_own_data:
        yield problem("blob store", "a private site uses only the broker", "leave out --blob-store")
    elif options.blob_store:
        yield await _examine_blob_store(options.blob_store)


async def _examine_blob_store(place: str) -> Finding:
    try:
        with machine.without_creating(place) as trial:
            await open_blob_store(trial)
    except (InvalidInput, OSError) as error:
        return problem("blob store", str(error), "correct --blob-store, or its AWS_* variables")
    return ok("blob store", "it can be written")
