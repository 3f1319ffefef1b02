"""What a private site keeps for itself, in a folder or object store that its workers share."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import obstore
from obstore.exceptions import BaseError
from obstore.store import LocalStore, MemoryStore, ObjectStore, from_url

from fedq_common.concurrency import in_thread
from fedq_common.errors import InvalidInput
from fedq_common.files import blob_of, sync
from fedq_protos.names import Blob
from fedq_protos.site import Site
from fedq_worker.trainer_protocol import StoreAddress

STORE_FAILED = "its state store failed; the worker's log says how"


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
    plain_http = any(value.startswith("http://") for value in options.values())
    store: ObjectStore = from_url(
        place, config=options, client_options={"allow_http": True} if plain_http else None
    )  # type: ignore[call-overload]
    if isinstance(store, MemoryStore):
        raise InvalidInput("`state` must outlast a worker, so it cannot be in memory")
    return store


class SiteStore:
    def __init__(self, site: Site) -> None:
        try:
            self._store = connect(StoreAddress.of(site))
        except (BaseError, OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise InvalidInput(f"cannot use the site's state store: {cause}") from error

    async def put(self, key: str, file: Path) -> None:
        """Returns once the object would survive a crash."""
        with _reaching():
            await obstore.put_async(self._store, key, file)
            if isinstance(self._store, LocalStore) and (root := self._store.prefix):
                for place in (Path(key), *Path(key).parents):
                    await in_thread(sync, root / place)

    async def save_state(self, run: str, client: str, steps: int, blob: Blob, file: Path) -> None:
        await self.put(f"{_folder(run, client)}/{steps}-{blob.sha256}", file)

    async def load_state(self, run: str, client: str, blob: Blob, file: Path) -> None:
        states = await self._states(run, client)
        for key in (key for key, (_, sha256) in states.items() if sha256 == blob.sha256):
            with _reaching(), file.open("wb") as opened:
                async for piece in await obstore.get_async(self._store, key):
                    await in_thread(opened.write, piece)
            if await in_thread(blob_of, file) == blob:
                return
        raise StoreError(
            f"the state of client {client} is missing from its state store, or damaged; "
            "every worker of a site needs the same store"
        )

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


def _folder(run: str, client: str) -> str:
    return f"runs/{run}/client-{quote(client, safe='').replace('%', '=')}"
