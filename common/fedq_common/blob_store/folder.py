"""A namespace in a shared folder. On one file system, a blob changes hands without a copy."""

import secrets
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from fedq_common.blob_files import link_or_copy, remove
from fedq_common.blob_store.interface import MARKER, require_size
from fedq_common.concurrency import in_thread


class FolderNamespace:
    def __init__(self, root: Path, inbox: str) -> None:
        self._folder = root / inbox

    async def open(self) -> None:
        def make() -> None:
            with suppress(FileExistsError):
                self._folder.mkdir()
                shutil.copymode(self._folder.parent, self._folder)  # Workers may be other users.
            (self._folder / MARKER).touch()

        await in_thread(make)

    async def is_open(self) -> bool:
        return await in_thread((self._folder / MARKER).exists)

    async def put(self, name: str, file: Path) -> None:
        def place() -> None:
            draft = self._folder / f"{name}.{secrets.token_hex(4)}"
            try:
                link_or_copy(file, draft)
                draft.replace(self._folder / name)
            finally:
                draft.unlink(missing_ok=True)

        await in_thread(place)

    async def get(self, name: str, size: int, file: Path) -> None:
        def take() -> None:
            found = (source := self._folder / name).lstat()
            if not stat.S_ISREG(found.st_mode):
                raise OSError(f"{name} is not a plain file")
            require_size(name, found.st_size, size)
            remove(file)
            link_or_copy(source, file)

        await in_thread(take)

    async def names(self) -> list[str]:
        return await in_thread(lambda: [path.name for path in self._folder.iterdir()])

    async def delete(self, name: str) -> None:
        await in_thread(remove, self._folder / name)

    async def close(self) -> None:
        with suppress(FileNotFoundError):
            await in_thread(shutil.rmtree, self._folder)
