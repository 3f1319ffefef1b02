"""Small charges, and a rival for a ledger that another process can import."""

from fedq_common.errors import OverBudget
from fedq_common.privacy.accounting import epsilon
from fedq_common.privacy.ledger import Ledger
from fedq_protos.privacy import Charge


def steps(count):
    return [Charge(noise=10, rate=1, steps=count)]


def cost(count):
    return epsilon(steps(count), 1e-5)


def reserves(ledger, run):
    try:
        ledger.reserve(run, steps(6))
    except OverBudget:
        return False
    return True


def race(folders, run, start, wins):
    for folder in folders:
        ledger = Ledger.in_folder(folder, limit=cost(10), delta=1e-5)
        start.wait(120)
        wins.put((folder, reserves(ledger, run)))
