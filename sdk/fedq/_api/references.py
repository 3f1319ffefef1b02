"""Naming what the service keeps."""

import re
from dataclasses import dataclass, field
from typing import Any, Protocol

from fedq._api.service_client import ServiceClient
from fedq_common.errors import InvalidInput, NotFound
from fedq_protos.privacy import Balance
from fedq_protos.service import AskBudget, DatasetInfo, ModelInfo


@dataclass(frozen=True)
class Reference:
    """A model or dataset on the service. Two are equal if they name the same one."""

    identifier: str
    name: str = field(default="", compare=False)
    description: str = field(default="", compare=False)
    meta: dict[str, Any] = field(default_factory=dict, compare=False)


class Identified(Protocol):
    @property
    def identifier(self) -> str: ...


def identifier_of(thing: Identified | str) -> str:
    identifier = thing if isinstance(thing, str) else getattr(thing, "identifier", None)
    if not isinstance(identifier, str):
        raise InvalidInput(f"expected a reference or an identifier, not a {type(thing).__name__}")
    return identifier


def could_be_stored(identifier: str) -> bool:
    return bool(re.fullmatch(r"[a-z0-9][a-z0-9-]{0,63}", identifier))


def stored(thing: Identified | str, noun: str) -> str:
    if not could_be_stored(identifier := identifier_of(thing)):
        raise NotFound(f"there is no {noun} {identifier!r:.200} on the service")
    return identifier


def budget_of(service: ServiceClient, dataset: str) -> dict[str, float | None]:
    balance = service.call(AskBudget(dataset=dataset), Balance)
    return {
        **balance.model_dump(include={"limit", "delta", "spent"}),
        "reserved": balance.committed - balance.spent,
        "left": balance.left,
    }


def reference_to(info: DatasetInfo | ModelInfo) -> Reference:
    meta: dict[str, Any] = {"owner": info.owner, "created": info.created}
    if isinstance(info, ModelInfo):
        meta |= {"size": info.size, "run": info.run}
    else:
        rows = info.profile.rows["train"]
        meta |= {"nb_samples": sum(rows), "clients": len(rows), "train_dataset": info.tests}
        meta["privacy_limit"] = info.privacy_limit
    return Reference(info.identifier, info.name, info.description, meta)
