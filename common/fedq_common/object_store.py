"""Folders and buckets, set up for slow lines and for stores that are only much like S3."""

import asyncio
import os
import secrets
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, ObjectStore, from_url

from fedq_common.blob_files import remove
from fedq_common.concurrency import in_thread, race
from fedq_common.files import blob_of, sync, write_at
from fedq_common.transport.chunks import ChunkSizer, in_chunks
from fedq_protos.names import Blob

# Each has 5 MiB, the least that S3 takes, and must cross within the request's timeout.
_PARTS_AT_ONCE = 3
_SMALLEST_RANGE, _LARGEST_RANGE = 2**18, 2**23
_PULSE_SECONDS = 1
_CONFLICTS = 20
_CONFLICT_SECONDS = 0.25
_CLIENT_OPTIONS = """
    allow_http allow_invalid_certificates connect_timeout default_content_type http1_only
    http2_keep_alive_interval http2_keep_alive_timeout http2_keep_alive_while_idle
    http2_max_frame_size http2_only pool_idle_timeout pool_max_idle_per_host proxy_ca_certificate
    proxy_excludes proxy_url randomize_addresses read_timeout timeout user_agent
""".split()  # noqa: SIM905


def open_url(
    url: str, options: dict[str, str], *, request_seconds: int, retries: int
) -> ObjectStore:
    """`options` may mix those of the store with those of its HTTP client."""
    given = {key.lower().removeprefix("aws_"): value for key, value in options.items()}
    config: Any = {key: value for key, value in given.items() if key not in _CLIENT_OPTIONS}
    client: Any = {"timeout": f"{request_seconds}s"}
    if url.startswith(("s3:", "s3a:")):
        config.setdefault("disable_bulk_delete", "true")  # Some stores lack it.
        # obstore reads these itself only if it is given no option for its client.
        client |= {k: v for k in _CLIENT_OPTIONS if (v := os.environ.get(f"AWS_{k.upper()}"))}
    if any(value.startswith("http://") for value in config.values()):
        client["allow_http"] = True
    client |= {key: value for key, value in given.items() if key in _CLIENT_OPTIONS}
    if url.startswith(("file:", "memory:")):
        return from_url(url, config=given or None)  # type: ignore[arg-type]
    retrying: Any = {"max_retries": retries, "retry_timeout": timedelta(seconds=request_seconds)}
    return from_url(url, config=config, client_options=client, retry_config=retrying)


def make_durable(store: ObjectStore, key: str) -> None:
    """A bucket's write is durable when it returns, and a folder's is not."""
    if isinstance(store, LocalStore) and (root := store.prefix):
        for place in (Path(key), *Path(key).parents):
            sync(root / place)


def read(store: ObjectStore, key: str) -> bytes:
    return obstore.get(store, key).bytes().to_bytes()


def create_once(store: ObjectStore, key: str, content: bytes) -> bytes:
    """Store `content` unless the key exists. Returns what is there, durably, either way."""
    for _ in range(_CONFLICTS):
        try:
            try:
                obstore.put(store, key, content, mode="create")
            except AlreadyExistsError:
                content = read(store, key)
        except FileNotFoundError:  # S3 also refuses while a rival's write, which may fail, is open.
            time.sleep(_CONFLICT_SECONDS)
        else:
            make_durable(store, key)
            return content
    raise BaseError(f"the store neither takes {key} nor has it")


def has_conditional_writes(store: ObjectStore) -> bool:
    """Some stores answer that they have created an object, when they have replaced one."""
    create_once(store, key := f"trial-{secrets.token_hex(6)}", b"first")
    kept = create_once(store, key, b"second")
    with suppress(BaseError, OSError):
        obstore.delete(store, key)
    return kept == b"first"


async def put_file(store: ObjectStore, key: str, file: Path) -> None:
    """Returns once the object would survive a crash."""
    await obstore.put_async(store, key, file, max_concurrency=_PARTS_AT_ONCE)
    await in_thread(make_durable, store, key)


async def size_of(store: ObjectStore, key: str) -> int:
    return (await obstore.head_async(store, key))["size"]


async def get_file(store: ObjectStore, key: str, size: int, file: Path) -> None:
    """In ranges, so that a request that fails or times out costs only its own."""
    sizer = ChunkSizer(_SMALLEST_RANGE, _LARGEST_RANGE)

    async def get(position: int, length: int) -> None:
        with sizer.timing(length):
            data = await obstore.get_range_async(store, key, start=position, length=length)
        await in_thread(write_at, file, position, memoryview(data))

    await in_thread(remove, file)
    file.touch()
    await in_chunks(range(size), sizer, get)


def wait_for_transfer(transfer: Coroutine[Any, Any, None], pulse: Callable[[], None]) -> None:
    """For a thread that must show signs of life. The store has timeouts of its own."""

    async def keep_pulsing() -> None:
        while True:
            await asyncio.sleep(_PULSE_SECONDS)
            pulse()

    asyncio.run(race(transfer, keep_pulsing()))


def fetch_blob(
    store: ObjectStore, key: str, blob: Blob, file: Path, pulse: Callable[[], None]
) -> bool:
    """False if it is missing or damaged."""
    with suppress(FileNotFoundError):
        if obstore.head(store, key)["size"] == blob.size:
            wait_for_transfer(get_file(store, key, blob.size, file), pulse)
            return blob_of(file) == blob
    return False
