"""Epsilon against published values, and noise against its target."""

import pytest

from fedq_common.errors import InvalidInput
from fedq_common.privacy.accounting import epsilon, noise_for
from fedq_protos.privacy import Charge
from support.privacy import rdp_epsilon


def charge(noise, rate, steps, **where):
    return Charge(noise=noise, rate=rate, steps=steps, **where)


# From the tests of Opacus and TensorFlow Privacy. The latter's PLD is another numerical method
# than PRV, whose bound may lie up to 0.02 above the truth.
@pytest.mark.parametrize(
    ("noise", "rate", "steps", "delta", "accountant", "published", "slack"),
    [
        (1.5, 0.04, 2250, 1e-5, "rdp", 7.329111, 1e-5),
        (1.5, 0.04, 2249, 1e-5, "prv", 6.777396, 1e-5),
        (1.3, 0.0025, 6000, 1e-5, "rdp", 0.724223, 1e-5),
        (1.0, 0.001, 30_000, 1e-7, "rdp", 1.415499, 1e-5),
        (0.7, 0.01, 120, 1e-5, "rdp", 3.239268, 1e-3),
        (0.7, 0.01, 120, 1e-5, "prv", 2.461238, 0.02),
        (0.7, 1, 2, 1e-5, "rdp", 10.860204, 1e-3),
        (0.7, 1, 2, 1e-5, "prv", 10.122495, 0.02),
    ],
)
def test_published_epsilons(noise, rate, steps, delta, accountant, published, slack):
    found = epsilon([charge(noise, rate, steps)], delta, accountant)

    assert found == pytest.approx(published, abs=slack)
    assert accountant == "rdp" or found >= published - 1e-5


@pytest.mark.parametrize(("target", "accountant"), [(0.05, "rdp"), (8, "rdp"), (1, "prv")])
def test_calibrated_noise_meets_its_target_and_wastes_little(target, accountant):
    noise = noise_for(target, 1e-5, 0.05, 20, accountant)

    assert 0.99 * target < epsilon([charge(noise, 0.05, 20)], 1e-5, accountant) <= target


def test_a_target_that_no_noise_meets_is_refused():
    with pytest.raises(InvalidInput, match="no noise gives an epsilon as low as 1e-06"):
        noise_for(1e-6, 1e-5, 1, 10, "rdp")


def test_parts_of_one_division_do_not_add_up_but_all_else_does():
    def spent(**where):
        return epsilon([charge(2, 0.1, 30), charge(2, 0.1, 50, **where)], 1e-5, "rdp")

    assert spent(part=1) == pytest.approx(rdp_epsilon((2, 0.1, 50)))
    for where in ({}, {"part": 1, "division": "other"}, {"split": "test"}):
        assert spent(**where) == pytest.approx(rdp_epsilon((2, 0.1, 80)))


def test_the_part_that_fares_worst_decides():
    histories = [(1.0, 0.01, 100), (3.0, 0.5, 40), (2.0, 0.1, 10)]
    charges = [charge(*each, part=part) for part, each in enumerate(histories)]

    assert epsilon(charges, 1e-5, "rdp") >= max(map(rdp_epsilon, histories))
    assert epsilon(charges, 1e-5, "rdp") < rdp_epsilon(*histories)


@pytest.mark.parametrize("rate", [0.01, 1])
def test_next_to_no_noise_costs_a_vast_epsilon(rate):
    assert epsilon([charge(1e-6, rate, 1)], 1e-5) > 1e9
