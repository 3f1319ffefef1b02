"""Progress on standard error, in one line that suits a terminal and a notebook alike."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]


def byte_bar(label: str | None, total: int) -> Any:
    """Hidden without a label."""
    return tqdm(desc=label, total=total, unit="B", unit_scale=True, disable=not (label and total))


def round_bar(label: str | None, done: int, total: int) -> Any:
    return tqdm(desc=label, initial=done, total=total, unit="round", disable=not label)


@contextmanager
def notice(shown: bool) -> Iterator[Callable[[str | None], None]]:
    """Says what is being waited for, if anything ever is."""
    if shown and not sys.stderr.isatty():
        # A log gets each reason once.
        say = cache(partial(print, file=sys.stderr, flush=True))
        yield lambda why: say(why) if why else None
        return
    with ExitStack() as lines:
        line = None

        def show(why: str | None) -> None:
            nonlocal line
            if shown and why and line is None:
                line = lines.enter_context(tqdm(bar_format="{desc} [{elapsed}]", leave=False))
            if line is not None:
                line.set_description_str(why or "")

        yield show
