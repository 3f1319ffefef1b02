"""What a private site keeps for itself, in a folder or object store that its workers share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import obstore
from obstore.exceptions import BaseError
from obstore.store import LocalStore, MemoryStore, ObjectStore

from fedq_common.audit import AuditLog, Event
from fedq_common.concurrency import in_thread
from fedq_common.errors import InvalidInput
from fedq_common.files import blob_of
from fedq_common.object_store import get_file, has_conditional_writes, open_url, put_file, size_of
from fedq_common.signing import SigningKey
from fedq_protos.names import Blob
from fedq_protos.site import Site
from fedq_worker.trainer_protocol import StoreAddress

STORE_FAILED = "its state store failed; the worker's log says how"
NO_CONDITIONAL_WRITES = (
    "the site's state store lets one write replace another, so neither a privacy_limit nor a key "
    "is safe with it; use a store that honours If-None-Match, or a folder"
)
# For three parts of an upload at 0.25 Mbit/s. This store has no fallback.
_REQUEST_SECONDS = 600


class StoreError(OSError):
    """Its text may leave the site. Its cause, which can name hosts and paths, does not."""


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except (BaseError, OSError) as error:
        raise StoreError(STORE_FAILED) from error


def connect(address: StoreAddress) -> ObjectStore:
    place, options = address.place, address.options
    if "://" not in place:
        if options:
            raise InvalidInput("state_options are for a URL, but `state` is a folder")
        return LocalStore(place, mkdir=True)
    store = open_url(place, options, request_seconds=_REQUEST_SECONDS, retries=10)
    if isinstance(store, MemoryStore):
        raise InvalidInput("`state` must outlast a worker, so it cannot be in memory")
    return store


def can_keep_a_ledger(store: ObjectStore) -> bool:
    return isinstance(store, LocalStore) or has_conditional_writes(store)


class SiteStore:
    def __init__(self, site: Site) -> None:
        try:
            self._store = connect(StoreAddress.of(site))
        except (BaseError, OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise InvalidInput(f"cannot use the site's state store: {cause}") from error
        self._audit_log = AuditLog(self._store, SigningKey(Path(site.key))) if site.key else None

    async def audit(self, event: Callable[[], Event]) -> None:
        """Does nothing at a site without a key."""
        if self._audit_log:
            with _reaching():
                await in_thread(self._audit_log.append, event())

    async def require_fit_for_a_ledger(self) -> None:
        """If the store is away, the trainer finds out before it charges anything."""
        with suppress(StoreError), _reaching():
            if not await in_thread(can_keep_a_ledger, self._store):
                raise InvalidInput(NO_CONDITIONAL_WRITES)

    async def put(self, key: str, file: Path) -> None:
        """Returns once the object would survive a crash."""
        with _reaching():
            await put_file(self._store, key, file)

    async def save_state(self, run: str, client: str, steps: int, blob: Blob, file: Path) -> None:
        await self.put(f"{_folder(run, client)}/{steps}-{blob.sha256}", file)

    async def require_state(self, run: str, client: str, blob: Blob) -> None:
        if not await self._keys_of(run, client, blob):
            raise _missing_state(client)

    async def _keys_of(self, run: str, client: str, blob: Blob) -> list[str]:
        states = await self._states(run, client)
        return [key for key, (_, sha256) in states.items() if sha256 == blob.sha256]

    async def load_state(self, run: str, client: str, blob: Blob, file: Path) -> None:
        for key in await self._keys_of(run, client, blob):
            with _reaching():
                await get_file(self._store, key, await size_of(self._store, key), file)
            if await in_thread(blob_of, file) == blob:
                return
        raise _missing_state(client)

    async def prune(self, run: str, client: str, steps: int, committed: Blob) -> None:
        """A task that starts from a state says that the coordinator has committed it. That ends
        the need for its forerunners and rivals, but not for any that a later task has written.
        """
        for key, (its_steps, sha256) in (await self._states(run, client)).items():
            if its_steps <= steps and sha256 != committed.sha256:
                with _reaching(), suppress(FileNotFoundError):
                    await obstore.delete_async(self._store, key)

    async def _states(self, run: str, client: str) -> dict[str, tuple[int, str]]:
        with _reaching():
            listed = await obstore.list(self._store, _folder(run, client)).collect_async()
        names = {each["path"]: each["path"].rpartition("/")[2].partition("-") for each in listed}
        return {key: (int(steps), sha) for key, (steps, _, sha) in names.items() if steps.isdigit()}


def _missing_state(client: str) -> StoreError:
    return StoreError(
        f"the state of client {client} is missing from its state store, or damaged; "
        "every worker of a site needs the same store"
    )


def _folder(run: str, client: str) -> str:
    return f"runs/{run}/client-{quote(client, safe='').replace('%', '=')}"
