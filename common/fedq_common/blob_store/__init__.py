"""A folder or bucket through which large blobs can go around the broker."""

import secrets
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from fedq_common.blob_store.folder import FolderNamespace
from fedq_common.blob_store.interface import BlobStore
from fedq_common.errors import InvalidInput


async def open_blob_store(place: str | None) -> BlobStore | None:
    """Raises InvalidInput unless it can be written to."""
    if not place:
        return None
    try:
        store = _in_bucket(place) if "://" in place else _in_folder(Path(place).absolute())
        trial = store(f"trial-{secrets.token_hex(6)}")
        await trial.open()
        await trial.close()
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot use the blob store: {error}") from error
    return store


def _in_folder(root: Path) -> BlobStore:
    root.mkdir(parents=True, exist_ok=True)
    return partial(FolderNamespace, root)


def _in_bucket(place: str) -> BlobStore:
    from fedq_common.blob_store.bucket import BucketNamespace, connect

    url = urlsplit(place)
    if url.scheme != "s3" or not url.netloc or "@" in place:
        raise ValueError("give a folder or s3://BUCKET/PREFIX, with keys in AWS_* variables")
    return partial(BucketNamespace, connect(place))
