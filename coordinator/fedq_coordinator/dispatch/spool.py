"""Uploads on disk between their arrival and the commit.

Nothing here is synced. Every file is checked against its hash before use, after a restart too,
so a power cut can only cost the time to train it again.
"""

from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType

from fedq_common.blob_files import Assembly, remove
from fedq_protos.reports import Report, Result, Upload, UploadChunk
from fedq_protos.wire import BadMessage, decode, encode


class Spool:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._arriving: dict[Path, Assembly] = {}

    def path(self, report: Report, upload: str) -> Path:
        return self._folder / report.upload_name(upload)

    def write(self, chunk: UploadChunk) -> None:
        path = self.path(chunk, chunk.upload)
        if path not in self._arriving:
            self._arriving[path] = Assembly(path)
        self._arriving[path].write(chunk.position, chunk.data)

    def arrived(self, report: Report, uploads: Iterable[str]) -> dict[str, int]:
        paths = {upload: self.path(report, upload) for upload in uploads}
        return {k: (self._arriving.get(v) or Assembly(v)).arrived for k, v in paths.items()}

    def record(self, result: Result, enclosed: Mapping[str, bytes] = MappingProxyType({})) -> None:
        for upload, content in enclosed.items():
            self._remove(path := self.path(result, upload))
            self._arriving[path] = Assembly(path)
            self._arriving[path].write(0, content)
        (self._folder / f"{result.task}.result").write_bytes(encode(result, checksum=True))

    def recorded(self) -> dict[str, Result]:
        """By task, the results that an earlier coordinator received."""
        results = {}
        for path in self._folder.glob("*.result"):
            with suppress(BadMessage):
                results[path.stem] = decode(path.read_bytes(), Result)
        return results

    def is_whole(self, result: Result) -> bool:
        return all(self._holds(result, upload) for upload in result.uploads())

    def _holds(self, result: Result, upload: Upload) -> bool:
        path = self.path(result, upload.id)
        return path.is_file() and self._assembly_of(path).blob() == upload.blob

    def _assembly_of(self, path: Path) -> Assembly:
        return self._arriving.pop(path, None) or Assembly(path)

    def discard(self, result: Result) -> None:
        (self._folder / f"{result.task}.result").unlink(missing_ok=True)
        for upload in result.uploads():
            self._remove(self.path(result, upload.id))

    def keep_only(self, tasks: Set[str]) -> None:
        for path in self._folder.iterdir():
            if path.name.partition(".")[0] not in tasks:
                self._remove(path)

    def _remove(self, path: Path) -> None:
        self._arriving.pop(path, None)
        remove(path)
