"""Strategies by name."""

from fedq_common.code import Unavailable
from fedq_common.strategies.base import Strategy
from fedq_common.strategies.fed_avg_w import FedAvgW
from fedq_protos.settings import unknown
from fedq_protos.tasks import Named

_BUILT_IN: dict[str, type[Strategy]] = {"fed_avg_w": FedAvgW}


def strategy_named(named: Named) -> Strategy:
    """Raises Unavailable for the name, and pydantic's ValidationError for the parameters."""
    if named.name not in _BUILT_IN:
        raise Unavailable(unknown("strategy", named.name, _BUILT_IN))
    return _BUILT_IN[named.name].model_validate(named.args)
