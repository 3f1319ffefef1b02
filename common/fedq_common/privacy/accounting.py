"""From releases to epsilon and back, by Opacus's accountants."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib.util import find_spec
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedq_common.code import Unavailable
from fedq_common.errors import InvalidInput
from fedq_protos.privacy import Accountant, Charge

# PRV takes up to a second for each different history, and memory in proportion to epsilon.
MAX_PRV_HISTORIES = 4
_MAX_PRV_EPSILON = 50
_MAX_PRV_STEPS = 10**5
_MAX_PRV_KINDS = 16
# Opacus's own orders end at 63, which cannot show an epsilon below about 0.1.
_HIGH_ORDERS = [128, 256, 512, 1024]
_LEAST_NOISE, _MOST_NOISE = 0.05, 1e6
_TOLERANCE = 0.003


class Releases(NamedTuple):
    noise: float
    rate: float
    steps: int


# All that one record may have entered.
History = tuple[Releases, ...]


def require_opacus() -> None:
    if find_spec("opacus") is None:
        raise Unavailable("differential privacy needs Opacus: pip install 'fedq[privacy]'")


def sampling_rate(batch_size: int | None, rows: int) -> float:
    return min(1.0, batch_size / rows) if batch_size and rows else 1.0


def default_delta(units: int) -> float:
    return 1 / (10 * max(1, units))


def epsilon(charges: Iterable[Charge], delta: float, accountant: Accountant = "prv") -> float:
    """An upper bound for the record that fares worst. It lies in one part of each division."""
    divisions = [_worst(histories) for histories in _histories(charges)]
    if not divisions:
        return 0.0
    require_opacus()
    # Each part of the most varied division in turn, beside an envelope of each other division.
    *others, varied = sorted(divisions, key=len)
    rest = sum(np.max([_curve(history) for history in worst], axis=0) for worst in others)
    bound = max(_from_curve(_curve(history) + rest, delta) for history in varied)
    too_costly = bound > _MAX_PRV_EPSILON or math.prod(map(len, divisions)) > MAX_PRV_HISTORIES
    if accountant == "rdp" or too_costly:
        return bound
    return min(bound, max(_prv(_merged(chain(*each)), delta) for each in product(*divisions)))


@lru_cache(4096)
def noise_for(
    target: float, delta: float, rate: float, steps: int, accountant: Accountant = "prv"
) -> float:
    """A noise multiplier that meets the target, and wastes next to none of it."""

    def excess(noise: float) -> float:
        spent = epsilon([Charge(noise=noise, rate=rate, steps=steps)], delta, accountant)
        return math.log(max(spent, 1e-12) / target)

    # RDP is quick, and the answer by PRV lies a little below its own.
    enough = 1.0 if accountant == "rdp" else noise_for(target, delta, rate, steps, "rdp")
    while excess(enough) > 0:
        if (enough := enough * 2) > _MOST_NOISE:
            raise InvalidInput(f"no noise gives an epsilon as low as {target:g} at delta {delta:g}")
    while excess(too_little := enough * 0.8) <= 0:
        if (enough := too_little) < _LEAST_NOISE:
            return enough
    # False position, since log epsilon is nearly linear in log noise. It aims just inside.
    while excess(enough) < -_TOLERANCE and enough / too_little > 1 + _TOLERANCE / 10:
        share = (excess(too_little) + _TOLERANCE / 2) / (excess(too_little) - excess(enough))
        guess = too_little * (enough / too_little) ** min(max(share, 0.05), 0.95)
        too_little, enough = (guess, enough) if excess(guess) > 0 else (too_little, guess)
    return enough


def _histories(charges: Iterable[Charge]) -> Iterator[set[History]]:
    divisions = defaultdict[tuple[str, str], dict[int, list[Releases]]](dict)
    for each in (charge for charge in charges if charge.steps):
        parts = divisions[each.split, each.division]
        parts.setdefault(each.part, []).append(Releases(each.noise, each.rate, each.steps))
    return ({_merged(part) for part in parts.values()} for parts in divisions.values())


def _merged(releases: Iterable[Releases]) -> History:
    steps = Counter[tuple[float, float]]()
    for each in releases:
        steps[each.noise, each.rate] += each.steps
    return tuple(sorted(Releases(*kind, count) for kind, count in steps.items()))


def _worst(histories: set[History]) -> list[History]:
    """Without those that reveal no more than another, release for release."""

    def covers(one: History, other: History) -> bool:
        return len(one) == len(other) and all(
            a.noise <= b.noise and a.rate >= b.rate and a.steps >= b.steps
            for a, b in zip(one, other, strict=True)
        )

    worst: list[History] = []
    for history in histories:
        if not any(covers(kept, history) for kept in worst):
            worst = [history, *(kept for kept in worst if not covers(history, kept))]
    return worst


@contextmanager
def _quietly() -> Iterator[None]:
    """Opacus warns of a loose bound, and takes log(0) at a rate of 1. Neither is an error."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Optimal order is the")
        yield


def _accountants() -> Any:
    """By the package's own name: threads that entered at different depths could deadlock."""
    import opacus

    return opacus.accountants


def _orders() -> list[float]:
    return [*_accountants().RDPAccountant.DEFAULT_ALPHAS, *_HIGH_ORDERS]


def _curve(history: History) -> NDArray[np.float64]:
    return np.asarray(sum(_one_step(each.noise, each.rate) * each.steps for each in history))


@lru_cache(16384)
def _one_step(noise: float, rate: float) -> NDArray[np.float64]:
    compute_rdp = _accountants().analysis.rdp.compute_rdp
    with _quietly():
        curve = compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=_orders())
    # Rounding must not turn a release into a credit, nor NaN pass for a small number.
    return np.asarray(np.where(np.isnan(curve), math.inf, curve).clip(min=0))


def _from_curve(curve: NDArray[np.float64], delta: float) -> float:
    get_privacy_spent = _accountants().analysis.rdp.get_privacy_spent
    with _quietly():
        return max(0.0, float(get_privacy_spent(orders=_orders(), rdp=curve, delta=delta)[0]))


@lru_cache(4096)
def _prv(history: History, delta: float) -> float:
    """Infinity where the numerical method cannot answer, which leaves the RDP bound."""
    if len(history) > _MAX_PRV_KINDS or sum(each.steps for each in history) > _MAX_PRV_STEPS:
        return math.inf
    accountant = _accountants().PRVAccountant()
    accountant.history = list(history)
    try:
        with _quietly():
            found = float(accountant.get_epsilon(delta))
    except (ValueError, RuntimeError):
        return math.inf
    return found if found >= 0 else math.inf
