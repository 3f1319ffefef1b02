"""BastionLab's privacy arguments as a job's [privacy] table."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from fedq._toml import explain
from fedq_common.errors import InvalidInput
from fedq_protos.privacy import PrivacySettings

DEFAULT_MAX_GRAD_NORM = 1.0


def asked(budget: float | None) -> float | None:
    """A budget that is None or negative asks for no privacy."""
    return None if budget is None or budget < 0 else budget


@dataclass(frozen=True)
class Defaults:
    """What a learner was made with. The arguments of `fit` and `test` override it."""

    table: Mapping[str, Any]
    max_grad_norm: float
    metric_eps_per_batch: float | None
    delta: float | None

    def for_fit(
        self, eps: float | None, max_grad_norm: float | None, metric_eps: float | None
    ) -> PrivacySettings | None:
        table = dict(self.table)
        if asked(self.metric_eps_per_batch) is not None:
            table.setdefault("metric_epsilon_per_batch", self.metric_eps_per_batch)
        if metric_eps is not None:
            table |= {"metric_epsilon": asked(metric_eps), "metric_epsilon_per_batch": None}
        if eps is not None:
            table |= {"epsilon": asked(eps), "noise_multiplier": None}
        if max_grad_norm is not None:
            table["max_grad_norm"] = max_grad_norm
        if not (table := {key: value for key, value in table.items() if value is not None}):
            if self.max_grad_norm != DEFAULT_MAX_GRAD_NORM:
                warnings.warn(
                    "the learner's max_grad_norm clips each record in a fit with eps; this fit "
                    "has no eps, so no gradient is clipped",
                    stacklevel=3,
                )
            return None
        if not table.keys() & {"epsilon", "noise_multiplier"}:
            raise InvalidInput(f"{' and '.join(table)} can only be honoured in a fit with eps")
        table = {"max_grad_norm": self.max_grad_norm, "delta": self.delta} | table
        try:
            return PrivacySettings.model_validate(table)
        except ValidationError as error:
            raise InvalidInput(explain(error, table, within=("privacy",))) from None

    def for_test(self, metric_eps: float | None) -> dict[str, float | None]:
        """The fields of the call."""
        if metric_eps is not None:
            return {"metric_epsilon": asked(metric_eps)}
        per_batch = self.table.get("metric_epsilon_per_batch", asked(self.metric_eps_per_batch))
        if (epsilon := self.table.get("metric_epsilon")) is not None:
            return {"metric_epsilon": epsilon}
        return {"metric_epsilon_per_batch": per_batch}
