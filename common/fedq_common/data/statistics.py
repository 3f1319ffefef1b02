"""A holder's statistics: computing them, merging them, and keeping back those of few rows."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from fedq_common.data.arrays import Array, chunks
from fedq_common.data.columns import INPUT, TARGET
from fedq_common.data.levels import MISSING_LEVEL, UNLISTED_GAP
from fedq_common.data.shard_data import ShardData
from fedq_common.data.table import Table
from fedq_common.errors import InvalidInput
from fedq_protos.statistics import ColumnStatistics, Histogram, Moments, Statistics

_BINS_PER_DEVIATION = 4
_MOST_HIDDEN = 0.2
_LARGEST = 1e140  # Their squares can still be summed.
_UNSCALED, _ROWS_FOR_SCALE = 50, 10_000


def statistics_of(
    shard: ShardData, labels: Sequence[str], classes: list[str] | None, *, in_full: bool
) -> Statistics:
    """Only `in_full` has it histograms, missing cells and labels."""
    sizes = Statistics(rows=shard.rows, rows_read=shard.rows + len(shard.unused))
    if not isinstance(table := shard.whole, Table):
        return sizes
    found = {}
    if raw := table.raw:
        columns = _Columns(shard, table.columns[INPUT], raw.names, raw.levels)
        found["columns"] = columns.statistics(in_full=in_full)
    names = list(labels) or ["label"]
    if in_full and (y := table.columns.get(TARGET)) is not None and y[:1].size == len(names):
        by_name = _Columns(shard, y, names, {names[0]: classes} if classes else {})
        found["labels"] = {
            name: each.model_copy(update={"missing": None})
            for name, each in by_name.statistics(in_full=True).items()
        }
    return sizes.model_copy(update=found)


def unscaled_columns(shard: ShardData) -> list[str]:
    """Those whose size is 50 or more, by its first rows."""
    if not (isinstance(table := shard.whole, Table) and table.raw and shard.rows):
        return []
    x = next(_Columns(shard, table.columns[INPUT], [], {}).parts())[:_ROWS_FOR_SCALE]
    sizes = np.abs(np.nan_to_num(x)).mean(0)
    names = zip(table.raw.names, sizes, strict=True)
    return [name for name, size in names if size >= _UNSCALED and name not in table.raw.levels]


class _Columns:
    def __init__(
        self, shard: ShardData, values: Array, names: list[str], levels: dict[str, list[str]]
    ) -> None:
        self._shard, self._values, self._names, self._levels = shard, values, names, levels

    def parts(self, rows: Array | None = None) -> Iterator[Array]:
        """By default, of the rows that are trained on."""
        rows = self._shard.picks if rows is None else rows
        for part in chunks(self._values, None if rows is None else len(rows)):
            if len(values := self._values[part if rows is None else rows[part]]):
                yield values.reshape(len(values), -1).astype(np.float64)

    def statistics(self, *, in_full: bool) -> dict[str, ColumnStatistics]:
        moments = self._moments()
        are_whole = self._are_whole() if in_full else []
        widths = self._widths(moments, are_whole) if in_full else {}
        counts = self._counts(widths)
        missing = self._missing() if in_full else [None] * len(self._names)
        columns = {}
        for place, name in enumerate(self._names):
            if (levels := self._levels.get(name)) is not None:
                named = {levels[code]: count for code, count in counts[place].items() if code >= 0}
                columns[name] = ColumnStatistics(missing=missing[place], counts=named)
            else:
                width = widths.get(place)
                histogram = _histogram(width, counts[place], are_whole[place]) if width else None
                columns[name] = ColumnStatistics(
                    missing=missing[place], moments=moments[place], histogram=histogram
                )
        return columns

    def _moments(self) -> list[Moments | None]:
        """In two passes, since sums of plain squares lose a small spread."""
        count, total, rest, squares = np.zeros((4, len(self._names)))
        for part in self.parts():
            for place in np.flatnonzero((np.abs(part) > _LARGEST).any(0)):
                raise InvalidInput(
                    f"{self._shard.name}: the column {self._names[place]!r} has a number too large"
                )
            count, total = count + (~np.isnan(part)).sum(0), total + np.nansum(part, 0)
        mean = total / count.clip(min=1)
        for part in self.parts():
            away = np.nan_to_num(part - mean)
            rest, squares = rest + away.sum(0), squares + np.square(away).sum(0)
        rest /= count.clip(min=1)
        squares = (squares - count * rest**2).clip(min=0)
        return [
            _moments(int(n), first, more, spread) if n else None
            for n, first, more, spread in zip(count, mean, rest, squares, strict=True)
        ]

    def _are_whole(self) -> list[bool]:
        are_whole = np.ones(len(self._names), bool)
        for part in map(np.nan_to_num, self.parts()):
            are_whole &= (part == part.round()).all(0)
        return list(are_whole.tolist())

    def _widths(self, moments: list[Moments | None], are_whole: list[bool]) -> dict[int, float]:
        widths = {}
        for place, (name, its) in enumerate(zip(self._names, moments, strict=True)):
            if its and name not in self._levels:
                least = max(1.0 * are_whole[place], abs(its.mean) * 2**-48, 2**-1000)
                widths[place] = 2.0 ** math.floor(
                    math.log2(max(its.std / _BINS_PER_DEVIATION, least))
                )
        return widths

    def _counts(self, widths: dict[int, float]) -> dict[int, Counter[int]]:
        """Of each bin, or of each level."""
        widths = widths | {k: 1.0 for k, name in enumerate(self._names) if name in self._levels}
        counts: dict[int, Counter[int]] = {place: Counter() for place in widths}
        for part in self.parts() if widths else ():
            for place, width in widths.items():
                values = part[:, place][~np.isnan(part[:, place])]
                bins, sizes = np.unique(np.floor(values / width).astype(int), return_counts=True)
                counts[place].update(dict(zip(bins.tolist(), sizes.tolist(), strict=True)))
        return counts

    def _missing(self) -> list[int | None]:
        lists = (self._levels.get(name) for name in self._names)
        marks = [np.nan if its is None else _code_of_gaps(its) for its in lists]
        total = np.zeros(len(self._names), int)
        for rows in (self._shard.picks, self._shard.unused):
            for part in self.parts(rows):
                total += (np.isnan(part) | (part == marks)).sum(0)
        return list(total.tolist())


def _code_of_gaps(levels: list[str]) -> int:
    return levels.index(MISSING_LEVEL) if MISSING_LEVEL in levels else UNLISTED_GAP


def _moments(count: int, first: float, more: float, squares: float) -> Moments:
    mean = first + more
    return Moments(count=count, mean=mean, remainder=more - (mean - first), squares=squares)


def _histogram(width: float, counts: Counter[int], is_whole: bool) -> Histogram:
    bins = sorted(counts)
    return Histogram(
        width=width, bins=bins, counts=[counts[each] for each in bins], of_whole_numbers=is_whole
    )


def widened(histograms: Sequence[Histogram], width: float) -> Histogram:
    """Their sum, in bins of a width that is at least each one's own."""
    counts: Counter[int] = Counter()
    for each in histograms:
        shift = round(math.log2(width) - math.log2(each.width))
        for place, count in zip(each.bins, each.counts, strict=True):
            counts[place >> shift] += count
    return _histogram(width, counts, all(each.of_whole_numbers for each in histograms))


def merged(holders: Sequence[Statistics]) -> Statistics:
    """The holders must spell their columns alike."""

    def by_name(tables: list[dict[str, ColumnStatistics]]) -> dict[str, ColumnStatistics]:
        names = dict.fromkeys(name for table in tables for name in table)
        return {name: _merged([t[name] for t in tables if name in t]) for name in names}

    return Statistics(
        rows=sum(each.rows for each in holders),
        rows_read=sum(each.rows_read for each in holders if not each.is_withheld),
        columns=by_name([each.columns for each in holders]),
        labels=by_name([each.labels for each in holders]),
    )


def _merged(columns: list[ColumnStatistics]) -> ColumnStatistics:
    missing = [each.missing for each in columns if each.missing is not None]
    histograms = [each.histogram for each in columns if each.histogram]
    counts = [Counter(each.counts) for each in columns if each.counts is not None]
    return ColumnStatistics(
        missing=sum(missing) if missing else None,
        moments=_merged_moments([each.moments for each in columns if each.moments]),
        histogram=widened(histograms, max(h.width for h in histograms)) if histograms else None,
        counts=dict(sum(counts, Counter())) if counts else None,
    )


def _merged_moments(parts: list[Moments]) -> Moments | None:
    if not (count := sum(each.count for each in parts)):
        return None
    origin = max(parts, key=lambda each: each.count).mean
    offsets = [(each, each.mean - origin + each.remainder) for each in parts]
    centre = math.fsum(each.count * offset for each, offset in offsets) / count
    squares = math.fsum(each.squares + each.count * (at - centre) ** 2 for each, at in offsets)
    return _moments(count, origin, centre, squares)


def withheld(statistics: Statistics) -> Statistics:
    return Statistics(rows=statistics.rows, rows_read=statistics.rows, is_withheld=True)


def without_small_counts(statistics: Statistics, least: int) -> Statistics:
    """What may leave a site whose policy.min_count is `least`."""
    if statistics.rows < least:
        return withheld(statistics)
    return statistics.model_copy(
        update={
            part: {name: _censored(each, least) for name, each in getattr(statistics, part).items()}
            for part in ("columns", "labels")
        }
    )


def _censored(column: ColumnStatistics, least: int) -> ColumnStatistics:
    if column.counts is not None:
        counts = {level: count for level, count in column.counts.items() if count >= least}
        # In the order of their names, since that of their first rows would tell of those.
        return ColumnStatistics(missing=column.missing, counts=dict(sorted(counts.items())))
    if not column.moments or column.moments.count < least:
        return ColumnStatistics(missing=column.missing)
    if not (histogram := column.histogram):
        return column
    most = _MOST_HIDDEN * column.moments.count
    while (
        sum(n for n in histogram.counts if n < least) > most
        and histogram.width < column.moments.std
    ):
        histogram = widened([histogram], 2 * histogram.width)
    shown = {k: n for k, n in zip(histogram.bins, histogram.counts, strict=True) if n >= least}
    return column.model_copy(
        update={
            "histogram": _histogram(histogram.width, Counter(shown), histogram.of_whole_numbers)
        }
    )
