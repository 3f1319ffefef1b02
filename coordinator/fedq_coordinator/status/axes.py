"""Where a value lies on a chart's axis, and which round numbers mark it."""

import math
from collections.abc import Callable
from typing import NamedTuple

_INTERVALS = 4
# Beyond this ratio, as when a loss explodes, an even scale would flatten all but the peak.
_WIDEST_EVEN_RATIO = 200


class Axis(NamedTuple):
    low: float
    high: float
    ticks: list[float]
    scale: Callable[[float], float] = float

    def share(self, value: float) -> float:
        """From 0 at its low end to 1 at its high end."""
        low, high = self.scale(self.low), self.scale(self.high)
        return (self.scale(value) - low) / (high - low)


def value_axis(low: float, high: float, ceiling: float = math.inf) -> Axis:
    """Ends on a tick at either side."""
    if low > 0 and high / low > _WIDEST_EVEN_RATIO:
        first, last = math.floor(math.log10(max(low, 1e-300))), math.ceil(math.log10(high))
        stride = math.ceil((last - first) / _INTERVALS)
        ticks = [10.0**power for power in range(first, last + stride, stride)]
        return Axis(ticks[0], ticks[-1], ticks, math.log10)
    if high - low <= max(1e-3 * abs(high), 1e-100):
        margin = max(abs(high) / 10, 0.01)
        low, high = max(low - margin, min(low, 0)), min(high + margin, ceiling)
    step = _round_step(high - low)
    ticks = [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
    return Axis(ticks[0], ticks[-1], ticks)


def round_axis(first: int, last: int) -> Axis:
    if first == last:
        return Axis(first - 1, last + 1, [first])
    step = max(1, int(_round_step(last - first)))
    return Axis(first, last, list(range(math.ceil(first / step) * step, last + 1, step)))


def _round_step(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / _INTERVALS))
    return next(power * n for n in (1, 2, 5, 10) if span / (power * n) <= _INTERVALS + 1)
