"""Checks of a private site: its state store, and its datasets as a worker would read them."""

from collections.abc import Iterator
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import ObjectStore

from fedq._doctor.findings import Finding, ok, problem, warning
from fedq._doctor.machine import without_creating
from fedq_common.code import Unavailable
from fedq_common.data import readers
from fedq_common.data.splits import open_splits, with_gaps_allowed
from fedq_common.errors import InvalidInput, users_code, with_notes
from fedq_common.files import scratch_folder
from fedq_common.object_store import has_conditional_writes
from fedq_common.privacy.accounting import require_opacus
from fedq_common.signing import SigningKey
from fedq_protos.site import Site, SiteDataset
from fedq_worker.site.ledgers import ledger_of
from fedq_worker.site.store import connect
from fedq_worker.trainer_protocol import StoreAddress


def examine_site(site: Site, file: Path) -> Iterator[Finding]:
    if not site.datasets:
        yield warning("dataset", "the site has none", f"add a table [datasets.NAME] to {file}")
    for name, dataset in site.datasets.items():
        yield _read(name, dataset, file)
    if site.key:
        yield _key(Path(site.key), file)
    try:
        with without_creating(site.state) as place:
            store = connect(StoreAddress.of(site).model_copy(update={"place": place}))
            yield _try_store(store, has_limits=site.needs_conditional_writes)
            for name, dataset in site.datasets.items():
                if dataset.privacy_limit:
                    yield _balance(store, name, dataset)
    except (BaseError, OSError, ValueError, InvalidInput) as error:
        cause = str(error).partition("\n")[0]
        yield problem("state store", cause, f"correct `state` or `state_options` in {file}")


def _read(name: str, dataset: SiteDataset, file: Path) -> Finding:
    files = [(path, split) for split, paths in dataset.files.items() for path in paths]
    try:
        if not dataset.label and any(readers.is_table(*each, dataset.reading) for each in files):
            found = f"{name}: its files are there, but a table cannot be read without its `label`"
            return warning("dataset", found, "set `label`, unless each job is to choose it")
        with scratch_folder("fedq-doctor-") as scratch, users_code("cannot read it"):
            splits = open_splits(dataset, with_gaps_allowed(dataset, dataset.reading), 0, scratch)
            for shard_data in splits.parts():
                shard_data.take([0])
    except InvalidInput as error:
        fix = f"correct the data, or [datasets.{name}] in {file}"
        return problem("dataset", f"{name}: {with_notes(error)}", fix)
    sizes = (f"{sum(each.rows for each in its)} {split}" for split, its in splits.by_name.items())
    return ok("dataset", f"{name}: {', '.join(sizes)} examples")


def _key(key: Path, file: Path) -> Finding:
    try:
        return ok("key", SigningKey(key).public)
    except InvalidInput as error:
        return problem("key", str(error), f"run `fedq key {file}`, or correct `key` there")


def _try_store(store: ObjectStore, *, has_limits: bool) -> Finding:
    if has_conditional_writes(store):
        return ok("state store", "it can be written and read")
    fix = "a privacy ledger needs conditional writes; use a store that has them, or a folder"
    return (problem if has_limits else warning)(
        "state store", "it lets one write replace another", fix
    )


def _balance(store: ObjectStore, name: str, dataset: SiteDataset) -> Finding:
    try:
        require_opacus()
        return ok("privacy", f"{name}: {ledger_of(store, name, dataset, None).balance()}")
    except InvalidInput as error:
        fix = "install the extra" if isinstance(error, Unavailable) else "see docs/runbook.md"
        return problem("privacy", f"{name}: {error}", fix)
