"""A privacy limit is an upload's, and shows on every dataset that was made from it."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import ValidationError

from fedq_common.errors import InvalidInput
from fedq_common.files import replacing, sync
from fedq_coordinator.service.catalog import DataEntry, DatasetEntry
from fedq_protos.service import Limit

# Among a ledger's entries, so that whatever copies those has the limit too.
LIMIT_FILE = "limit.json"


def with_limits(
    everything: Iterable[DataEntry], limits: Mapping[str, Limit]
) -> dict[str, DataEntry]:
    """Everything by id, once those uploads have those limits."""
    after = {each.info.identifier: each for each in everything}
    for name, limit in limits.items():
        after[name] = after[name].model_copy(update=terms_of(limit))
    for name, each in after.items():
        if isinstance(each, DatasetEntry):
            info = each.info.model_copy(update=_lowest([after[origin] for origin in each.origins]))
            after[name] = each.model_copy(update={"info": info})
    return after


def terms_of(limit: Limit) -> dict[str, float]:
    return limit.model_dump(include=set(Limit.model_fields), exclude_none=True)


def _lowest(uploads: list[DataEntry]) -> dict[str, float | None]:
    return {
        key: min(filter(None, (getattr(each, key) for each in uploads)), default=None)
        for key in Limit.model_fields
    }


def write_limit(entries: Path, upload: DataEntry) -> None:
    limit = Limit(privacy_limit=upload.privacy_limit, privacy_delta=upload.privacy_delta)
    entries.mkdir(parents=True, exist_ok=True)
    with replacing(entries / LIMIT_FILE) as draft:
        draft.write_text(limit.model_dump_json(), encoding="utf-8")
    for folder in entries.parents[:2]:
        sync(folder)


def read_limit(entries: Path) -> Limit | None:
    try:
        return Limit.model_validate_json((entries / LIMIT_FILE).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise InvalidInput(f"{entries / LIMIT_FILE} is damaged") from None
