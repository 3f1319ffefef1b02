"""Uploads on disk between their arrival and the commit.

Nothing here is synced. Every file is checked against its hash before use, after a restart too,
so a power cut can only cost the time to train it again.
"""

from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from fedq_common.files import blob_of, write_at
from fedq_protos.reports import Report, Result, UploadChunk
from fedq_protos.wire import BadMessage, decode, encode


class Spool:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder

    def path(self, report: Report, upload: str) -> Path:
        return self._folder / f"{report.task}.{report.worker}.{upload}"

    def write(self, chunk: UploadChunk) -> None:
        write_at(self.path(chunk, chunk.upload), chunk.position, chunk.data)

    def record(self, result: Result) -> None:
        (self._folder / f"{result.task}.result").write_bytes(encode(result))

    def recorded(self) -> dict[str, Result]:
        """By task, the results that an earlier coordinator received."""
        results = {}
        for path in self._folder.glob("*.result"):
            with suppress(BadMessage):
                results[path.stem] = decode(path.read_bytes(), Result)
        return results

    def is_whole(self, result: Result) -> bool:
        paths = {self.path(result, upload.id): upload.blob for upload in result.uploads()}
        return all(path.is_file() and blob_of(path) == blob for path, blob in paths.items())

    def discard(self, result: Result) -> None:
        (self._folder / f"{result.task}.result").unlink(missing_ok=True)
        for upload in result.uploads():
            self.path(result, upload.id).unlink(missing_ok=True)

    def keep_only(self, tasks: Set[str]) -> None:
        for path in self._folder.iterdir():
            if path.name.partition(".")[0] not in tasks:
                path.unlink(missing_ok=True)
