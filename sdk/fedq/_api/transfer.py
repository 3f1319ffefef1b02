"""Moving files to and from the service, a few chunks at a time."""

import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from fedq._api.bars import byte_bar
from fedq._api.service_client import Answer, Promise, ServiceClient, made
from fedq_common.errors import FedqError, InvalidInput, Unreachable
from fedq_common.files import blob_of, read_at, replacing, write_at
from fedq_protos import service as calls
from fedq_protos.names import Blob
from fedq_protos.reports import CHUNK_BYTES

AnyCall = TypeVar("AnyCall", bound=calls.Transfer)

_CHUNKS_IN_FLIGHT = 4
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


class Transfer:
    """Owns one folder of files on the service, which removes it if this process dies."""

    def __init__(self, service: ServiceClient, label: str | None) -> None:
        self._service, self._label, self._name = service, label, secrets.token_hex(16)

    def made(self, kind: type[AnyCall], /, **fields: object) -> AnyCall:
        return made(kind, transfer=self._name, **fields)

    def end(self) -> None:
        with suppress(FedqError):  # The service removes a forsaken transfer by itself.
            self._service.call(self.made(calls.EndTransfer), calls.Done, _FAREWELL_SECONDS)

    def upload(self, files: Mapping[Blob, Path], chunk_size: int = CHUNK_BYTES) -> None:
        """Those that this user has not stored before."""
        if chunk_size < 1:
            raise InvalidInput(f"chunk_size must be at least 1, not {chunk_size}")
        offered, size, lacking = list(files), min(chunk_size, CHUNK_BYTES), list[Blob]()
        for start in range(0, len(offered), calls.MAX_OFFERED_BLOBS):
            offer = self.made(calls.Offer, blobs=offered[start : start + calls.MAX_OFFERED_BLOBS])
            lacking += self._service.call(offer, calls.Files).blobs.values()
        puts = (
            self.made(calls.Put, blob=blob, position=at, data=read_at(files[blob], at, size))
            for blob in lacking
            for at in range(0, blob.size, size)
        )
        with byte_bar(self._label, sum(blob.size for blob in lacking)) as bar:
            for put, _ in self._pipelined(puts, calls.Done):
                bar.update(len(put.data))

    def export(self, what: str, identifier: str, round: int | None = None) -> calls.Exported:
        call = self.made(calls.Export, what=what, identifier=identifier, round=round)
        return self._service.call(call, calls.Exported)

    def download(self, blobs: Mapping[str, Blob], folder: Path) -> None:
        """Each file appears whole or not at all."""
        with byte_bar(self._label, sum(blob.size for blob in blobs.values())) as bar:
            for name, blob in blobs.items():
                if Path(name).is_absolute() or ".." in Path(name).parts:
                    raise FedqError(f"the service sent a file named {name!r}")
                (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
                positions = range(0, blob.size, CHUNK_BYTES)
                gets = (self.made(calls.Get, blob=blob, position=at) for at in positions)
                with replacing(path) as draft:
                    draft.write_bytes(b"")
                    for get, piece in self._pipelined(gets, calls.Piece):
                        write_at(draft, get.position, piece.data)
                        bar.update(len(piece.data))
                    if blob_of(draft) != blob:
                        raise FedqError(f"{name} does not match its hash; its copy may be damaged")

    def _pipelined(
        self, each: Iterable[AnyCall], kind: type[Answer]
    ) -> Iterator[tuple[AnyCall, Answer]]:
        flying: deque[tuple[AnyCall, Promise[Answer]]] = deque()
        try:
            for call in each:
                flying.append((call, self._service.send(call, kind)))
                if len(flying) == _CHUNKS_IN_FLIGHT:
                    call, promise = flying.popleft()
                    yield call, promise.result()
            while flying:
                call, promise = flying.popleft()
                yield call, promise.result()
        finally:
            for _, promise in flying:
                promise.future.cancel()


def files_in(folder: Path, blobs: Iterable[Blob]) -> dict[Blob, Path]:
    return {blob: folder / blob.sha256 for blob in blobs}
