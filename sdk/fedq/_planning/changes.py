"""Telling whether a job is the one that a stored run began with."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedq_common import code
from fedq_common.data.readers import Place, files_of
from fedq_common.errors import InvalidInput
from fedq_common.files import blob_of
from fedq_coordinator.state.plan import Plan
from fedq_protos.job import WAITING_KEYS, Job
from fedq_protos.sources import HELD_OUT, ImagesAndMasks

# Compared by content, through their hashes.
_PATH_KEYS = {"data.train", "data.test", "data.validation", "model.file", "model.weights"}
_METRICS = "evaluate.metrics."


def sources(job: Job) -> dict[str, str]:
    """A hash of all that the job names outside itself. A file that only moved keeps its hash."""
    files = {"model.file": job.model.file, "model.weights": job.model.weights}
    try:
        hashes = {key: blob_of(Path(path)).sha256 for key, path in files.items() if path} | {
            f"data.{split}": " ".join(_hash_of_data(path, split) for path in paths)
            for split, paths in job.data.files.items()
        }
    except OSError as error:
        raise InvalidInput(f"cannot read {error.filename}: {error.strerror}") from error
    named = {"model.factory": job.model.factory, "data.factory": job.data.factory} | job.functions
    digests = {
        key: (code.identify_metric if key.startswith(_METRICS) else code.identify)(name).digest
        for key, name in named.items()
        if name
    }
    return hashes | {key: digest for key, digest in digests.items() if digest}


def _hash_of_data(source: Place, split: str) -> str:
    digest, path = hashlib.sha256(), Path(source)
    if isinstance(source, ImagesAndMasks):
        digest.update(str(source.binary).encode())
    for file in files_of(source, split):
        # An image's folder is its label.
        place = file.parent.relative_to(path) if file.parent.is_relative_to(path) else Path()
        digest.update(bytes(place) + blob_of(file).sha256.encode())
    return digest.hexdigest()


def changes(plan: Plan, job: Job, hashes: dict[str, str]) -> Iterator[str]:
    before, after = _keys(plan.job), _keys(job)
    if not job.data.population:  # The stored job has the count that its data turned out to have.
        after["data.clients"] = before["data.clients"]
    for key in before | after:
        was, now = before.get(key), after.get(key)
        if key == "rounds" and job.rounds >= plan.job.rounds:
            if was != now and plan.privacy and plan.privacy.rounds:
                yield (
                    f"rounds was {was}, now {now}, but the noise spreads the privacy target over "
                    f"{was}; to add rounds later, a job must give noise_multiplier and no target"
                )
            elif was != now and (reason := plan.why_not_extended()):
                yield f"rounds was {was}, now {now}, but {reason}"
            continue
        if was != now and (key not in _PATH_KEYS or not (was and now)):
            yield f"{key.replace('strategy.args', 'strategy')} was {_shown(was)}, now {_shown(now)}"
        elif plan.sources.get(key) != hashes.get(key):
            yield f"{key}: the content behind {_shown(now)} has changed"
    for key in (key for key in hashes if key.startswith(_METRICS) and key in plan.sources):
        if plan.sources[key] != hashes[key]:
            yield f"{key}: the content behind {job.functions[key]!r} has changed"


def _keys(job: Job) -> dict[str, Any]:
    keys = _flat(job.model_dump()) | _flat({"train": job.train.arithmetic.model_dump()})
    for split in HELD_OUT:  # A table of paths counts as one.
        keys = {k: v for k, v in keys.items() if not k.startswith(f"data.{split}.")}
        keys[f"data.{split}"] = getattr(job.data, split) and str(getattr(job.data, split))
    return {k: v for k, v in keys.items() if k.removeprefix("round.") not in WAITING_KEYS}


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_table = isinstance(value, dict)
        flat |= _flat(value, f"{prefix}{key}.") if is_table else {f"{prefix}{key}": value}
    return flat


def _shown(value: object) -> str:
    single = value[0] if isinstance(value, list) and len(value) == 1 else value
    return "not set" if single is None else repr(single)
