"""Finding a RabbitMQ, or installing one from conda-forge into the user's cache."""

import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import structlog
from filelock import AsyncFileLock
from platformdirs import user_cache_path

from fedq_common.errors import FedqError

log = structlog.get_logger()

_PACKAGE = "rabbitmq-server>=4.2,<5"


class Installation(NamedTuple):
    server: Path
    epmd: Path  # Erlang's port mapper, which lies beside `erl`


async def find_rabbitmq() -> Installation:
    if on_path := shutil.which("rabbitmq-server"):
        return _installation(Path(on_path))
    cache = user_cache_path("fedq", ensure_exists=True)
    prefix = cache / "rabbitmq-4"
    async with AsyncFileLock(cache / "install.lock"):
        if not (prefix / "complete").exists():
            await _install(prefix, cache / "packages")
    return _installation(prefix / "bin" / "rabbitmq-server")


def _installation(launcher: Path) -> Installation:
    # Debian's launcher insists on root and on the system's node. The real script is under lib.
    scripts = (launcher.parent.parent / "lib" / "rabbitmq").glob("*bin/rabbitmq-server")
    epmd = shutil.which("epmd", path=launcher.parent) or shutil.which("epmd")
    if epmd is None:
        raise FedqError(f"{launcher} needs Erlang, but its `epmd` is not on PATH")
    return Installation(next(scripts, launcher), Path(epmd))


async def _install(prefix: Path, packages: Path) -> None:
    import rattler  # Slow to import, and needed once.

    log.warning("installing RabbitMQ from conda-forge, once: about 125 MB", into=str(prefix))
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        records = await rattler.solve(
            ["conda-forge"],
            [_PACKAGE],
            gateway=rattler.Gateway(cache_dir=packages, show_progress=sys.stderr.isatty()),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        log.info("downloading", packages=len(records), bytes=sum(r.size or 0 for r in records))
        await rattler.install(records, prefix, cache_dir=packages, execute_link_scripts=False)
    except Exception as error:  # Rattler's errors have no common base.
        raise FedqError(
            f"cannot install RabbitMQ from conda-forge: {error}\n"
            "Put a rabbitmq-server on PATH, or give --broker a URL."
        ) from error
    (prefix / "complete").touch()
    shutil.rmtree(packages, ignore_errors=True)
    log.info("RabbitMQ installed")
