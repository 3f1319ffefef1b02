"""Checking a plan that a caller made, before the service acts on it."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedq_common.errors import InvalidInput, NotAllowed
from fedq_common.strategies import ENTRY_POINTS, strategy_named
from fedq_coordinator.service.catalog import DatasetEntry
from fedq_coordinator.state.plan import Head, Plan
from fedq_protos.names import POOL, is_client_name
from fedq_protos.settings import unknown
from fedq_protos.shards import Shard, Uploaded
from fedq_protos.sources import HELD_OUT

_MAX_START_BYTES = 64 * 2**20


class Start(BaseModel):
    plan: Plan
    head: Head


def read_start(path: Path) -> Start:
    if path.stat().st_size > _MAX_START_BYTES:
        raise InvalidInput(f"the plan is over the limit of {_MAX_START_BYTES} bytes")
    try:
        start = Start.model_validate_json(path.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InvalidInput(
            f"the service cannot read the plan, perhaps as its fedq is older: "
            f"{where:.100}: {first['msg']:.200}"
        ) from error
    # Made anew, so that the caller neither skips rounds nor knows the key that draws clients.
    size = start.plan.job.round.clients_per_task or 1
    head = Head(round=0, weights=start.head.weights, clients_per_task=size)
    return Start(plan=start.plan, head=head)


def shards_of(dataset: DatasetEntry, *, divided: bool) -> list[Shard]:
    rows = dataset.info.profile.rows["train"]
    parts = zip(dataset.shards, rows, strict=True) if divided else [(dataset.blob, sum(rows))]
    return [Shard(source=Uploaded(blob=blob), rows=count) for blob, count in parts]


def with_datasets(plan: Plan, datasets: Mapping[str, DatasetEntry]) -> Plan:
    """The caller names datasets, and never learns the hashes of their shards."""
    clients, held_out = plan.clients, dict(plan.held_out)
    for split, dataset in datasets.items():
        if split == "train":
            clients = {str(i): shard for i, shard in enumerate(shards_of(dataset, divided=True))}
        else:
            held_out[split] = shards_of(dataset, divided=False)
    return plan.model_copy(update={"clients": clients, "held_out": held_out})


def check_plan(plan: Plan, served: list[str], *, trusted: bool = False) -> None:
    """`trusted` is for a service that is the caller's own."""
    check_sites(plan.sites, served)
    if ":" in plan.job.strategy.name and not trusted:
        raise NotAllowed(
            f"the server half of {plan.job.strategy.name:.200} would run in the service, which "
            "imports nothing that a job names; use `fedq run`, or have the operator install it "
            f"under the entry-point group {ENTRY_POINTS}"
        )
    shards = [*plan.clients.values(), *(s for each in plan.held_out.values() for s in each)]
    sound = {
        "its clients": len(plan.clients) == plan.job.data.population
        and all(map(is_client_name, plan.clients))
        and any(shard.rows for shard in plan.clients.values()),
        "its arithmetic": plan.blueprint.arithmetic == plan.job.train.arithmetic,
        "its kind of client": plan.blueprint.is_flower == bool(plan.job.model.flower),
        "its splits": plan.held_out.keys() <= set(HELD_OUT),
        "its sites": {shard.site for shard in shards} <= set(plan.sites),
    }
    for part in (part for part, is_sound in sound.items() if not is_sound):
        raise InvalidInput(f"the plan does not agree with its job about {part}")
    try:
        strategy_named(plan.job.strategy)
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise InvalidInput(f"the strategy {plan.job.strategy.name} is refused: {reason}") from error


def check_sites(sites: Iterable[str], served: list[str]) -> None:
    for site in sorted(set(sites) - {POOL, *served}):
        raise InvalidInput(
            f"{unknown('site', site, served)} (`fedq site add NAME` adds one; for a site that "
            "has credentials already, start `fedq coordinator` with `--site NAME`)"
        )
