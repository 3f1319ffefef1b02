"""How the sites' data differs now from what a plan was made for, which may be long ago."""

from collections.abc import Iterable, Mapping
from itertools import chain

from pydantic import ValidationError

from fedq_common.errors import InvalidInput
from fedq_coordinator.admission.rules import Problems
from fedq_coordinator.state.plan import Plan
from fedq_protos.job import WAITING_KEYS, Job
from fedq_protos.shards import AtSite, Shard
from fedq_protos.surveys import Profile


def changed_rows(plan: Plan, profiles: Mapping[str, Profile], *, trains: bool) -> Problems:
    """The site would refuse such a shard, but by then another might have spent some budget."""
    job, clients = plan.job, list(_resized(plan.clients.values() if trains else (), profiles))
    needed = job.round.min_clients or job.clients_per_round
    if len(clients) > job.clients_per_round - needed:  # Or else the rounds do without them.
        yield from clients
    yield from _resized(chain(*plan.held_out.values()), profiles)


def _resized(shards: Iterable[Shard], profiles: Mapping[str, Profile]) -> Problems:
    for shard in shards:
        if isinstance(source := shard.source, AtSite) and (profile := profiles.get(shard.site)):
            parts = profile.rows.get(source.split, [])
            if (rows := parts[source.part] if source.part < len(parts) else 0) != shard.rows:
                part = f" in part {source.part}" if source.part or len(parts) > 1 else ""
                yield InvalidInput(
                    f"the dataset {source.dataset} at site {shard.site} has {rows} {source.split} "
                    f"examples{part}, but had {shard.rows} when the run was planned; "
                    "restore its data, or start afresh with a new learner or run"
                )


def changed_classes(plan: Plan, profiles: Mapping[str, Profile]) -> Problems:
    """A learner is planned without privacy, so its classes may have been found in records."""
    listed = {name for its in profiles.values() if its.columns for name in its.layout.classes or []}
    planned = set(plan.layout.classes or [])
    # A site that has not answered may list the rest.
    if listed - planned or (planned - listed and profiles.keys() >= set(plan.job.data.sites)):
        yield InvalidInput(
            "the sites list other classes than the run was planned with, and classes that were "
            "found in the data could reveal a record; make a new learner"
        )


def with_waiting(job: Job, keys: Mapping[str, object]) -> Job:
    """With the deadline, the quorum and the stall timeout of a resume."""
    tables = job.model_dump()
    tables["round"] |= {key: keys[key] for key in WAITING_KEYS if key in keys}
    try:
        return job.model_copy(update={"round": Job.model_validate(tables).round})
    except ValidationError as error:
        first = error.errors()[0]
        where = f"{'.'.join(map(str, first['loc']))}: " if first["loc"] else ""
        raise InvalidInput(where + first["msg"].removeprefix("Value error, ")) from error
