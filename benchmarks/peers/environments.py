"""What a system needs from the network, fetched into the user's cache before it is cut off."""

import asyncio
import importlib.util
import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Environment:
    """A virtual environment with one peer from PyPI."""

    package: str
    version: str
    borrows_torch: bool = False

    @property
    def folder(self) -> Path:
        return user_cache_path("fedq") / "peers" / f"{self.package}-{self.version}-{_PYTHON}"

    def install(self) -> None:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder.parent / "install.lock"):
            if not (complete := self.folder / "complete").exists():
                self._create()
                complete.touch()
        if self.borrows_torch:
            self._borrow_torch()

    def _create(self) -> None:
        requirement = f"{self.package}=={self.version}"
        print(f"installing {requirement} into {self.folder}, once", file=sys.stderr)
        venv.create(self.folder, clear=True, symlinks=True, with_pip=True)
        pip = [self.folder / "bin" / "python", "-m", "pip", "install", "--quiet", requirement]
        if subprocess.run(pip, stdout=sys.stderr).returncode:
            sys.exit(f"cannot install {requirement}; pip's output above says why")

    def _borrow_torch(self) -> None:
        """Puts our packages behind the peer's own. Before pip, they would count as installed."""
        torch = importlib.util.find_spec("torch")
        assert torch
        link = self.folder / "lib" / _PYTHON / "site-packages" / "borrowed.pth"
        link.write_text(f"{Path(str(torch.origin)).parents[1]}\n")


def install_rabbitmq() -> None:
    from fedq._broker.install import find_rabbitmq

    asyncio.run(find_rabbitmq())
