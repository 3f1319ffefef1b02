"""What `fedq key` and `fedq audit` do. They need neither the site's data nor its peers."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import ObjectStore

from fedq._api.tables import print_table
from fedq._toml import read_tables, validated
from fedq_common import audit
from fedq_common.errors import InvalidInput
from fedq_common.signing import SigningKey, create_key
from fedq_protos.secure import public_key
from fedq_protos.site import Site
from fedq_worker.site.store import connect
from fedq_worker.trainer_protocol import StoreAddress


def _site_and_key(file: Path) -> tuple[Site, Path]:
    tables = read_tables(file, "site")
    tables = {k: v for k, v in tables.items() if k not in ("datasets", "secure_aggregation")}
    if not (site := validated(Site, tables, file)).key:
        raise InvalidInput(f'{file} names no key; add key = "{site.name}.key" above its tables')
    return site, Path(site.key)


def public_key_of(file: Path) -> str:
    _, key = _site_and_key(file)
    try:
        if not key.exists():
            create_key(key)
    except OSError as error:
        raise InvalidInput(f"cannot write {key}: {error.strerror}") from None
    return SigningKey(key).public


@contextmanager
def _store_of(site: Site) -> Iterator[ObjectStore]:
    try:
        if "://" not in site.state and not Path(site.state).is_dir():
            raise InvalidInput(f"there is no state folder {site.state}, so no audit log")
        yield connect(StoreAddress.of(site))
    except (BaseError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise InvalidInput(f"cannot use the site's state store: {cause}") from error


def verified_head(file: Path, head: str | None, earlier_keys: Sequence[str]) -> audit.Head:
    site, key = _site_and_key(file)
    if head is not None and not re.fullmatch(r"[1-9][0-9]{0,8}:[0-9a-f]{64}", head.strip()):
        raise InvalidInput("--head must be N:HASH, as this command prints it")
    try:
        keys = [*map(public_key, earlier_keys)]
    except ValueError as error:
        raise InvalidInput(f"--key: {error}") from None
    if key.exists() or not keys:  # An auditor needs only the public half.
        keys.append(SigningKey(key).public)
    number, _, sha256 = (head or "").strip().partition(":")
    with _store_of(site) as store:
        found = audit.verify(store, keys, audit.Head(int(number), sha256) if head else None)
    if not found.n:
        raise InvalidInput("the audit log has no entries")
    return found


def show_log(file: Path, run: str | None, *, as_json: bool) -> None:
    cohorts: dict[tuple[str | None, str | None], list[str]] = {}
    shown = []
    with _store_of(_site_and_key(file)[0]) as store:
        for entry in (each for each in audit.entries(store) if run in (None, each.run)):
            series, has_changed = (entry.run, entry.purpose), False
            if entry.cohort:
                has_changed = cohorts.get(series, entry.cohort) != entry.cohort
                cohorts[series] = entry.cohort
            shown.append((entry, has_changed))
    if run and not shown:
        raise InvalidInput(f"the audit log has no entry of the run {run}")
    if as_json:
        print(json.dumps([e.model_dump() | {"cohort_changed": changed} for e, changed in shown]))
    else:
        headers = ["N", "TIME", "RUN", "ROUND", "TASK", "SENT", "BYTES", "NOTE"]
        print_table(headers, (_row(*each) for each in shown))


def _row(entry: audit.Entry, has_changed: bool) -> list[str]:
    size = entry.message.size + sum(each.size for each in entry.uploads.values())
    notes = [
        entry.failure and f"failed: {entry.failure.splitlines()[0]:.100}",
        entry.cohort and f"{'CHANGED ' * has_changed}cohort {', '.join(entry.cohort)}",
        entry.ledger and f"epsilon {entry.ledger.epsilon:.3g}",
    ]
    number = "" if entry.round is None else str(entry.round)
    cells = entry.time[:19], entry.run or "", number, entry.work or "", entry.kind, str(size)
    return [str(entry.n), *cells, "; ".join(map(str, filter(None, notes)))]
