"""One order of features and of classes for all sources, whatever each one's own."""

from collections import Counter
from collections.abc import Mapping

from fedq_common.data.column_names import ColumnNames
from fedq_common.data.labels import gist
from fedq_common.data.numbering import common_numbering
from fedq_common.errors import InvalidInput
from fedq_protos.data import Layout, ReadOptions
from fedq_protos.settings import unknown


def agree(layouts: Mapping[str, Layout], reading: ReadOptions) -> Layout:
    """`layouts` is keyed by what messages should call each source."""
    common_numbering({name: own.numbering for name, own in layouts.items()})
    return Layout(
        features=_features(layouts, reading),
        classes=_classes(layouts, reading),
        id=next((own.id for own in layouts.values() if own.id), None),
        dropped=sorted({name for own in layouts.values() for name in own.dropped}),
    )


def require_dropped(layout: Layout, reading: ReadOptions) -> None:
    """Some tables may lack a column of `drop`. If all do, a misspelt one is still a feature."""
    for name in (name for name in reading.drop or [] if name not in layout.dropped):
        raise InvalidInput(f"`drop`: {unknown('column', name, layout.features or [])}")


def _features(layouts: Mapping[str, Layout], reading: ReadOptions) -> list[str] | None:
    tables = {name: own.features for name, own in layouts.items() if own.features is not None}
    if reading.features is not None:
        agreed, origin = reading.features, "`features` lists"
    elif tables:
        first, agreed = next(iter(tables.items()))
        origin = f"{first} has"
    else:
        return None
    for source, own in tables.items():
        if missing := _outside(agreed, ColumnNames(own)):
            raise InvalidInput(f"{source} lacks the column {missing}, which {origin}")
        if reading.features is None and (extra := _outside(own, ColumnNames(agreed))):
            raise InvalidInput(
                f"{source} has the column {extra}, which {next(iter(tables))} lacks; "
                "list it in `drop`, or the columns to use in `features`"
            )
    return agreed


def _classes(layouts: Mapping[str, Layout], reading: ReadOptions) -> list[str] | None:
    # A source without rows has an empty list, and goes with labels of either kind.
    named = {source: own.classes for source, own in layouts.items() if own.classes}
    if reading.classes is not None:
        for source, own in named.items():
            if strays := _outside(own, set(reading.classes)):
                raise InvalidInput(f"{source} has the class {strays}, which `classes` lacks")
        return reading.classes
    if not named:
        return None
    if numeric := [source for source, own in layouts.items() if own.classes is None]:
        raise InvalidInput(
            f"the labels are text in {next(iter(named))} but numbers in {numeric[0]}; "
            "write them alike, or list them all in `classes`"
        )
    holders = {label: source for source, own in named.items() for label in own}
    spellings = Counter(map(gist, holders))
    if twins := sorted((c for c in holders if spellings[gist(c)] > 1), key=gist):
        one, other = (f"{label!r:.80} in {holders[label]}" for label in twins[:2])
        raise InvalidInput(
            f"the labels {one} and {other} look like one class; "
            "spell them alike, or list both in `classes` if they are two"
        )
    # Classes that were found are sorted, so any other order is one that a site has listed.
    orders = (own for own in named.values() if own != sorted(own) and len(own) == len(holders))
    return next(orders, sorted(holders))


def _outside(names: list[str], known: ColumnNames | set[str]) -> str:
    """The names that are not known, in words, or an empty string."""
    strays = [name for name in names if name not in known]
    more = f" (and {len(strays) - 1} more)" if len(strays) > 1 else ""
    return f"{strays[0]!r:.80}{more}" if strays else ""
