"""A history's curves, as what an SVG needs. Positions are percentages, from the top left."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fedq_coordinator.monitoring.status_source import History, curves_of
from fedq_coordinator.status.axes import Axis, round_axis, value_axis
from fedq_coordinator.status.figures import figure, percent

# About one for each two pixels.
_BUCKETS = 250
# So that no span between two values overflows.
_LARGEST = 1e100

_Point = tuple[int, float]
_Stretch = list[_Point]


class Line(NamedTuple):
    key: str
    name: str
    latest: str
    path: str
    end: tuple[float, float] | None


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]


def charts_of(history: History) -> list[Chart]:
    return [_chart(title, names, history) for title, names in curves_of(history).items()]


def _chart(title: str, names: dict[str, str], history: History) -> Chart:
    stretches = {key: _stretches(history, key) for key in names}
    values = [value for line in stretches.values() for part in line for _, value in part] or [0, 1]
    is_share = title.endswith("accuracy") and min(values) >= 0 and max(values) <= 1
    across = round_axis(history[0]["round"], history[-1]["round"])
    up = value_axis(min(values), max(values), ceiling=1 if is_share else math.inf)

    def line(key: str) -> Line:
        parts = [[(_x(across, n), _y(up, value)) for n, value in part] for part in stretches[key]]
        # `h0` makes a dot of a stretch that has one point.
        path = "".join("M" + " ".join(f"{x},{y}" for x, y in part) + "h0" for part in parts)
        latest = next(figure(each, key) for each in reversed(history) if key in each)
        return Line(key, names[key], latest, path, parts[-1][-1] if parts else None)

    return Chart(
        title,
        [line(key) for key in names],
        {_x(across, tick): f"{tick:,}" for tick in across.ticks},
        {_y(up, tick): percent(tick) if is_share else f"{tick:.5g}" for tick in up.ticks},
    )


def _x(axis: Axis, value: float) -> float:
    return round(100 * axis.share(value), 2)


def _y(axis: Axis, value: float) -> float:
    return round(100 - 100 * axis.share(value), 2)


def _stretches(history: History, key: str) -> list[_Stretch]:
    """The line breaks where rounds have no finite value."""
    stretches: list[_Stretch] = [[]]
    for points in _buckets(history, key):
        if points:
            stretches[-1] += points
        else:
            stretches.append([])
    return [each for each in stretches if each]


def _buckets(history: History, key: str) -> Iterator[_Stretch]:
    """Of a long history, each bucket keeps its extremes, so that no spike is lost."""
    history = [each for each in history if key in each]  # Not every round may have been scored.
    size = math.ceil(len(history) / _BUCKETS)
    for start in range(0, len(history), size):
        points = [
            (each["round"], max(-_LARGEST, min(value, _LARGEST)))
            for each in history[start : start + size]
            if (value := each.get(key)) is not None and math.isfinite(value)
        ]
        by_value = sorted(points, key=lambda point: point[1])
        last = points[-1:] if start + size >= len(history) else []
        yield sorted({*by_value[:1], *by_value[-1:], *last})
