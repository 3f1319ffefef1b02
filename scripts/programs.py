"""Install programs from conda-forge: programs.py FOLDER PACKAGE... Run it with .venv's Python."""

import asyncio
import sys
from pathlib import Path

import rattler


def install(prefix: Path, *packages: str, runs_at: Path | None = None) -> Path:
    """Returns the folder of the programs. `runs_at` is for a prefix that will be moved."""

    async def solve_and_link() -> None:
        machine = rattler.VirtualPackage.detect()
        await rattler.install(
            await rattler.solve(["conda-forge"], packages, virtual_packages=machine),
            prefix,
            alternative_target_prefix=runs_at,
            execute_link_scripts=False,
            show_progress=False,
        )

    stamp = prefix / "installed"
    if not stamp.exists() or stamp.read_text() != " ".join(packages):
        asyncio.run(solve_and_link())
        stamp.write_text(" ".join(packages))
    return prefix / "bin"


if __name__ == "__main__":
    install(Path(sys.argv[1]).absolute(), *sys.argv[2:])
