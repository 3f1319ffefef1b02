"""Moving files to and from the service, a few chunks at a time."""

import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fedq._api.bars import byte_bar
from fedq._api.service_client import Ask, ServiceClient, made, with_new_id
from fedq_common.blob_files import Coverage
from fedq_common.concurrency import for_each
from fedq_common.errors import FedqError, InvalidInput, Unreachable
from fedq_common.files import blob_of, replacing, write_at
from fedq_common.transport.chunks import ChunkSizer, in_chunks, send_chunks, whole_chunks
from fedq_protos import service as calls
from fedq_protos.names import Blob
from fedq_protos.reports import CHUNK_BYTES

AnyCall = TypeVar("AnyCall", bound=calls.Transfer)

_OFFERED_AT_ONCE = 500
_SMALL_BYTES = 2**16
_SMALL_FILES_AT_ONCE = 4
_FAREWELL_SECONDS = 5


@contextmanager
def transferring(service: ServiceClient, label: str | None = None) -> Iterator["Transfer"]:
    """With a label, it shows progress. What the block has not stored is gone when it ends."""
    transfer = Transfer(service, label)
    try:
        yield transfer
    except Unreachable:
        service.send(
            transfer.made(calls.EndTransfer), calls.Done
        )  # In case the service comes back.
        raise
    except BaseException:
        transfer.end()
        raise
    transfer.end()


@dataclass
class _Moving:
    """A file on its way, across any number of lost links."""

    blob: Blob
    path: Path
    sizer: ChunkSizer
    bar: Any
    arrived: Coverage = field(default_factory=Coverage)

    @property
    def rest(self) -> range:
        return range(self.arrived.end, self.blob.size)

    @contextmanager
    def moving(self, position: int, length: int) -> Iterator[None]:
        with self.sizer.timing(length):
            yield
        before = self.arrived.end
        self.arrived.add(position, length)
        self.bar.update(self.arrived.end - before)


class Transfer:
    """Owns one folder of files on the service, which removes it if this process dies."""

    def __init__(self, service: ServiceClient, label: str | None) -> None:
        self._service, self._label, self._name = service, label, secrets.token_hex(16)
        self._download_sizer = whole_chunks()

    def made(self, kind: type[AnyCall], /, **fields: object) -> AnyCall:
        return made(kind, transfer=self._name, **fields)

    def end(self) -> None:
        with suppress(FedqError):  # The service removes a forsaken transfer by itself.
            self._service.call(self.made(calls.EndTransfer), calls.Done, _FAREWELL_SECONDS)

    def upload(self, files: Mapping[Blob, Path], chunk_size: int = CHUNK_BYTES) -> None:
        """Those that this user has not stored before."""
        if chunk_size < 1:
            raise InvalidInput(f"chunk_size must be at least 1, not {chunk_size}")
        offered, lacking = list(files), list[Blob]()
        for start in range(0, len(offered), _OFFERED_AT_ONCE):
            offer = self.made(calls.Offer, blobs=offered[start : start + _OFFERED_AT_ONCE])
            lacking += self._service.call(offer, calls.Files).blobs.values()
        sizer = ChunkSizer(largest=min(chunk_size, CHUNK_BYTES))
        with byte_bar(self._label, sum(blob.size for blob in lacking)) as bar:
            unsent = [_Moving(blob, files[blob], sizer, bar) for blob in lacking]
            self._move(unsent, self._put, sizer)

    def export(self, what: str, identifier: str, round: int | None = None) -> calls.Exported:
        call = self.made(calls.Export, what=what, identifier=identifier, round=round)
        exported = self._service.call(call, calls.Exported)
        self._download_sizer = ChunkSizer() if exported.has_any_chunks else whole_chunks()
        return exported

    def download(self, blobs: Mapping[str, Blob], folder: Path) -> None:
        """Each file appears whole or not at all."""
        sizer = self._download_sizer
        with byte_bar(self._label, sum(blob.size for blob in blobs.values())) as bar:
            for name, blob in blobs.items():
                if Path(name).is_absolute() or ".." in Path(name).parts:
                    raise FedqError(f"the service sent a file named {name!r}")
                (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as draft:
                    draft.write_bytes(b"")
                    self._move([_Moving(blob, draft, sizer, bar)], self._get, sizer)
                    if blob_of(draft) != blob:
                        raise FedqError(f"{name} does not match its hash; its copy may be damaged")

    def _move(
        self,
        files: list[_Moving],
        move_rest: Callable[[Ask, _Moving], Awaitable[None]],
        sizer: ChunkSizer,
    ) -> None:
        # Small ones go side by side, since each is mostly a round trip.
        small = [each for each in files if each.blob.size <= _SMALL_BYTES]

        async def attempt(ask: Ask) -> None:
            try:
                await for_each(small, partial(move_rest, ask), at_once=_SMALL_FILES_AT_ONCE)
                for file in (each for each in files if each.rest):
                    await move_rest(ask, file)
            except Exception:
                sizer.reset()
                raise

        self._service.start(attempt).result()

    async def _put(self, ask: Ask, file: _Moving) -> None:
        async def put(position: int, data: bytes) -> None:
            call = self.made(calls.Put, blob=file.blob, position=position, data=data)
            with file.moving(position, len(data)):
                await ask(with_new_id(call), calls.Done)

        await send_chunks(file.path, file.rest, file.sizer, put)

    async def _get(self, ask: Ask, file: _Moving) -> None:
        async def get(position: int, length: int) -> None:
            call = self.made(calls.Get, blob=file.blob, position=position, length=length)
            with file.moving(position, length):
                write_at(file.path, position, (await ask(with_new_id(call), calls.Piece)).data)

        await in_chunks(file.rest, file.sizer, get)


def files_in(folder: Path, blobs: Iterable[Blob]) -> dict[Blob, Path]:
    return {blob: folder / blob.sha256 for blob in blobs}
