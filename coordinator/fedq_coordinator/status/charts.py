"""Curves, as what an SVG needs. Positions are percentages, from the top left."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from fedq_coordinator.monitoring.status_source import History, curves_of
from fedq_coordinator.status.axes import Axis, round_axis, value_axis
from fedq_coordinator.status.figures import figure, percent

# About one for each two pixels.
_BUCKETS = 250
# So that no span between two values overflows.
_LARGEST = 1e100
_COLOURS = 7
_DASHES = 3

_Point = tuple[int, float]
_Stretch = list[_Point]


class Curve(NamedTuple):
    """One key of the rounds that have it."""

    key: str
    name: str
    style: str
    history: History
    # The key of a deviation, which is drawn as a band around the curve.
    spread: str | None = None


class Line(NamedTuple):
    key: str
    name: str
    style: str
    latest: str
    # The round of `latest`, unless that is where the axis ends.
    as_of: int | None
    path: str
    band: str
    end: tuple[float, float] | None


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]


def nth_style(number: int) -> str:
    return f"level-{number % _COLOURS} dash-{number // _COLOURS % _DASHES}"


def charts_of(history: History) -> list[Chart]:
    return [
        chart(title, [Curve(key, name, name, history) for key, name in names.items()], [history])
        for title, names in curves_of(history).items()
    ]


def chart(title: str, curves: Sequence[Curve], spanning: Sequence[History]) -> Chart:
    """Its axis has the rounds of all the histories in `spanning`. Empty curves are left out."""
    scored = (c._replace(history=[each for each in c.history if c.key in each]) for c in curves)
    lines = [(each, _stretches(each)) for each in scored if each.history]
    is_fraction = all(0 <= v <= 1 for _, parts in lines for part in parts for _, v in part)
    is_share = is_fraction and title.endswith("accuracy")
    # A band would otherwise reach past what such a score can be.
    limits = (0, 1) if is_fraction and not title.endswith("loss") else (-math.inf, math.inf)
    drawn = [(each, parts, _band(each, *limits)) for each, parts in lines]
    values = [v for _, parts, band in drawn for part in (*parts, *band) for _, v in part] or [0, 1]
    last = max(history[-1]["round"] for history in spanning if history)
    across = round_axis(min(history[0]["round"] for history in spanning if history), last)
    up = value_axis(min(values), max(values), ceiling=1 if is_share else math.inf)

    def path(parts: list[_Stretch], close: str) -> str:
        placed = ((f"{_x(across, n)},{_y(up, value)}" for n, value in part) for part in parts)
        return "".join(f"M{' '.join(part)}{close}" for part in placed)

    def line(curve: Curve, parts: list[_Stretch], band: list[_Stretch]) -> Line:
        newest = curve.history[-1]
        return Line(
            curve.key,
            curve.name,
            curve.style,
            latest=figure(newest, curve.key),
            as_of=newest["round"] if newest["round"] != last else None,
            path=path(parts, "h0"),  # That makes a dot of a stretch that has one point.
            band=path(band, "z"),
            end=(_x(across, parts[-1][-1][0]), _y(up, parts[-1][-1][1])) if parts else None,
        )

    return Chart(
        title,
        [line(*each) for each in drawn],
        {_x(across, tick): f"{tick:,}" for tick in across.ticks},
        {_y(up, tick): percent(tick) if is_share else f"{tick:.5g}" for tick in up.ticks},
    )


def _x(axis: Axis, value: float) -> float:
    return round(100 * axis.share(value), 2)


def _y(axis: Axis, value: float) -> float:
    return round(100 - 100 * axis.share(value), 2)


def is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def bounded(value: float) -> float:
    return max(-_LARGEST, min(value, _LARGEST))


def _stretches(curve: Curve) -> list[_Stretch]:
    """The line breaks where rounds have no finite value."""
    stretches: list[_Stretch] = [[]]
    for points in _buckets(curve.history, curve.key):
        if points:
            stretches[-1] += points
        else:
            stretches.append([])
    return [each for each in stretches if each]


def _buckets(history: History, key: str) -> Iterator[_Stretch]:
    """Of a long history, each bucket keeps its extremes, so that no spike is lost."""
    size = math.ceil(len(history) / _BUCKETS)
    for start in range(0, len(history), size):
        points = [
            (each["round"], bounded(each[key]))
            for each in history[start : start + size]
            if is_finite(each[key])
        ]
        by_value = sorted(points, key=lambda point: point[1])
        last = points[-1:] if start + size >= len(history) else []
        yield sorted({*by_value[:1], *by_value[-1:], *last})


def _band(curve: Curve, lowest: float, highest: float) -> list[_Stretch]:
    """Outlines: along the top, and back along the bottom."""
    if not (spread := curve.spread):
        return []
    key, outlines = curve.key, []
    some = curve.history[:: -math.ceil(len(curve.history) / _BUCKETS)][::-1]
    for has_values, group in groupby(some, lambda each: is_finite(each[key])):
        if has_values:
            rounds = list(group)
            top = [(each["round"], min(each[key] + each[spread], highest)) for each in rounds]
            bottom = [(each["round"], max(each[key] - each[spread], lowest)) for each in rounds]
            outlines.append(top + bottom[::-1])
    return outlines
