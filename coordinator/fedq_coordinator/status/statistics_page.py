"""`fedq stats`: each column at each holder on one axis, those that differ most coming first."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from fedq_common.data.description import spelled_alike
from fedq_common.data.statistics import merged, widened
from fedq_coordinator.status.rendering import render
from fedq_protos.statistics import ColumnStatistics, Moments, Statistics

MOST_HOLDERS = 12
_MOST_COLUMNS = 200
_COLOURS = 7
_BARS_ACROSS = 48


class Bar(NamedTuple):
    """In percent of its plot."""

    left: float
    width: float
    height: float
    colour: str
    title: str


class Line(NamedTuple):
    holder: str
    bars: list[Bar]
    mean_at: float | None
    summary: str
    missing: float | None


class Card(NamedTuple):
    name: str
    lines: list[Line]
    # The ends of the axis, or the levels that have a colour.
    ends: tuple[str, str] | None
    levels: list[str]
    # From 0: about how many deviations the holder that is farthest lies from all together.
    difference: float


def largest(holders: Mapping[str, Statistics]) -> dict[str, Statistics]:
    """As many as can be shown, in their own order."""
    shown = set(sorted(holders, key=lambda name: -holders[name].rows)[:MOST_HOLDERS])
    return {name: its for name, its in holders.items() if name in shown}


def statistics_page(name: str, holders: Mapping[str, Statistics]) -> bytes:
    holders = spelled_alike(holders)
    pooled, shown = merged([*holders.values()]), largest(holders)
    labels = [_card(each, "labels", pooled, shown) for each in pooled.labels]
    cards = [_card(each, "columns", pooled, shown) for each in pooled.columns]
    cards.sort(key=lambda card: -card.difference)
    sizes = {"holders": len(holders), "columns": len(cards), "rows": pooled.rows}
    return render(
        "statistics.html",
        name=name,
        shown=shown,
        labels=labels,
        cards=cards[:_MOST_COLUMNS],
        **sizes,
    )


def _card(name: str, part: str, pooled: Statistics, holders: Mapping[str, Statistics]) -> Card:
    whole: ColumnStatistics = getattr(pooled, part)[name]
    counts = whole.counts or {}
    levels = sorted(sorted(counts, key=lambda level: -counts[level])[:_COLOURS])
    ends = _ends(whole) if whole.moments else None
    lines, differences = [], [0.0]
    for holder, its in [*holders.items(), ("all", pooled)]:
        column = getattr(its, part).get(name, ColumnStatistics())
        missing = its.missing_share(column)
        line = Line(holder, [], None, "withheld" if its.rows else "", missing)
        if ends and column.moments and whole.moments:
            line = _numeric(line, column, column.moments, *ends)
            differences.append(
                abs(column.moments.mean - whole.moments.mean) / (whole.moments.std or 1)
            )
        elif column.counts:
            line = line._replace(bars=_stacked(column.counts, its.rows, levels), summary="")
            shares = ((column.counts.get(k, 0) / its.rows, counts[k] / pooled.rows) for k in levels)
            differences.append(sum(abs(own - usual) for own, usual in shares))
        differences.append(2 * abs((missing or 0) - (pooled.missing_share(whole) or 0)))
        lines.append(line)
    last = 1 if whole.histogram and whole.histogram.of_whole_numbers else 0
    labelled = (
        (_number(ends[0], ends[1] - ends[0]), _number(ends[1] - last, ends[1] - ends[0]))
        if ends
        else None
    )
    return Card(name, lines, labelled, levels, max(differences))


def _ends(column: ColumnStatistics) -> tuple[float, float]:
    """Of the bins, but no further out than four deviations."""
    assert column.moments
    mean, histogram = column.moments.mean, column.histogram
    reach = (
        max(4 * column.moments.std, 2 * histogram.width if histogram else 0, abs(mean) * 1e-14) or 1
    )
    if not (histogram and histogram.bins):
        return mean - reach, mean + reach
    low, high = histogram.bins[0] * histogram.width, (histogram.bins[-1] + 1) * histogram.width
    return max(min(low, mean), mean - reach), min(max(high, mean), mean + reach)


def _numeric(line: Line, column: ColumnStatistics, own: Moments, low: float, high: float) -> Line:
    def place(value: float) -> float:
        return round(100 * min(max((value - low) / (high - low), 0), 1), 2)

    bars = []
    if column.histogram and column.histogram.bins:
        width = max(column.histogram.width, 2 ** math.ceil(math.log2((high - low) / _BARS_ACROSS)))
        histogram = widened([column.histogram], width)
        for each, count in zip(histogram.bins, histogram.counts, strict=True):
            left, right = place(each * width), place((each + 1) * width)
            title = f"{count:,} rows from {_number(each * width, width)}"
            height = round(100 * count / max(histogram.counts), 1)
            bars.append(Bar(left, round(right - left, 2), height, "level-0", title))
    summary = mean_and_deviation(own.mean, own.std)
    # A whole number stands in the middle of its bar.
    shift = 0.5 if column.histogram and column.histogram.of_whole_numbers else 0
    return line._replace(bars=bars, mean_at=place(own.mean + shift), summary=summary)


def _stacked(counts: Mapping[str, int], rows: int, levels: list[str]) -> list[Bar]:
    bars, left = [], 0.0
    for colour, level in enumerate(levels):
        share = 100 * counts.get(level, 0) / rows
        title = f"{level or 'missing'}: {share:.0f}%"
        bars.append(Bar(round(left, 2), round(share, 2), 100, f"level-{colour}", title))
        left += share
    return [
        *bars,
        Bar(round(left, 2), round(max(0, 100 - left), 2), 100, "other", "other or withheld"),
    ]


def mean_and_deviation(mean: float, std: float) -> str:
    return f"{_number(mean, std)} ± {_number(std, std)}"


def _number(value: float, spread: float) -> str:
    """With enough digits to show a difference of `spread`."""
    extra = math.log10(abs(value) / spread) if value and spread else 0
    return f"{value:.{min(16, max(3 + max(0, int(extra)), min(7, len(str(int(abs(value)))))))}g}"
