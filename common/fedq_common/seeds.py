"""Every random choice in a run is keyed by what it is for, never by what happened before it."""

import hashlib
import json


def derive_seed(seed: int, purpose: str, *keys: int | str) -> int:
    digest = hashlib.sha256(json.dumps([seed, purpose, *keys]).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
