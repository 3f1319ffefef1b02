"""What a run starts from, and where it stands after each commit. Stored as JSON."""

from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from fedq_common.data.batches import steps_per_epoch
from fedq_common.privacy.randomness import new_key
from fedq_common.secure.charter import charter_for
from fedq_protos.data import Layout
from fedq_protos.job import Job
from fedq_protos.model_spec import ModelSpec
from fedq_protos.names import POOL, Blob
from fedq_protos.privacy import Accountant, Charge, PlannedRelease, ScoreNoise
from fedq_protos.secure import Charter, SiteLimits
from fedq_protos.shards import Shard
from fedq_protos.surveys import Profile, Survey
from fedq_protos.tasks import Patch
from fedq_protos.wire import added

# One line of history.jsonl.
Record = dict[str, JsonValue]
# Its key for the sites whose held-out rows are not in the scores.
MISSING_SITES = "missing_sites"


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class Past(_Stored):
    """What a run had done under earlier calibrations, when it was given its present one."""

    round: int = 0
    steps: dict[str, int] = Field(default_factory=dict)
    charges: list[Charge] = Field(default_factory=list)
    # By private site.
    planned: dict[str, list[PlannedRelease]] = Field(default_factory=dict)


class Calibration(_Stored):
    """The noise of a run with DP, fixed before its first round."""

    delta: float
    accountant: Accountant
    # The last round that the job's target was spread over. None if it gave the noise itself.
    rounds: int | None
    # DP-SGD's multiplier for each client that has examples, or else the coordinator's one.
    noise: dict[str, float]
    central_noise: float | None
    scores: ScoreNoise | None
    past: Past = Past()


class Origin(_Stored):
    """What it takes to use the trained model elsewhere."""

    # Where the job's own modules were.
    folder: str | None = None
    # The name or folder of the pretrained model that an adapter is for.
    base_model: str | None = None
    # Of one example, by column.
    input_shapes: dict[str, list[int]] = Field(default_factory=dict)


class LateSites(_Stored):
    """Those that were away when the run was planned, and what it takes to let them join."""

    sites: list[str]
    question: Survey
    # That of a site which was there. Theirs must be like it.
    like: Profile


class SecurePlan(_Stored):
    limits: dict[str, SiteLimits]
    # What the sites know its sums by, if that is not the run's id. A test has a name of its own.
    name: str | None = None


class Plan(_Stored):
    """A job, with its model and data turned into blobs."""

    job: Job
    # Hashes of the files and the code that the job names, by the key that names them.
    sources: dict[str, str]
    blueprint: ModelSpec
    layout: Layout = Layout()
    parameters: list[str]  # those that are trained and shared
    aliases: dict[str, str]
    clients: dict[str, Shard]
    # By split, one shard for each site that has it.
    held_out: dict[str, list[Shard]]
    # No client goes further into its data than this, so a last round of `steps` may be short.
    epoch_limit: int | None = None
    has_accuracy: bool = False
    privacy: Calibration | None = None
    # The pool's data has a privacy_limit, so no record may make a task fail or show in an error.
    is_limited: bool = False
    origin: Origin = added(Origin())
    late: LateSites | None = added(None)
    secure: SecurePlan | None = added(None)

    def charter(self, run: str) -> Charter:
        assert self.secure
        sites: dict[str, list[str]] = {site: [] for site in self.secure.limits}
        for client, shard in self.clients.items():
            sites.get(shard.site, []).append(client)
        name, limits = self.secure.name or run, self.secure.limits.values()
        return charter_for(name, self.job.data.dataset, sites, limits)

    def why_not_summed(self, split: str) -> str | None:
        holders, needed = (
            {each.site for each in self.held_out[split]},
            self.charter("any").min_sites,
        )
        if len(holders) >= needed:
            return None
        return f"a sum needs {needed} sites, and only {len(holders)} have {split} data"

    def batch_size(self, client: str) -> int:
        sizes = self.job.train.batch_size
        return sizes[self._places[client] if len(sizes) > 1 else 0]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {client: place for place, client in enumerate(self.clients)}

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        copy = super().model_copy(update=update, deep=deep)
        vars(copy).pop("_places", None)  # It may have other clients.
        return copy

    def steps_per_epoch(self, client: str) -> int:
        return steps_per_epoch(self.clients[client].rows, self.batch_size(client))

    def steps_per_round(self, client: str) -> int:
        train, per_epoch = self.job.train, self.steps_per_epoch(client)
        return per_epoch and (train.steps or per_epoch * (train.epochs or 1))

    def optimizer_steps(self, client: str, steps: int) -> int:
        """That these steps of its first rounds make. Each round ends with one."""
        per_round, together = self.steps_per_round(client), self.job.train.accumulate
        rounds, rest = divmod(steps, max(1, per_round))
        return rounds * -(-per_round // together) + -(-rest // together)

    def why_not_extended(self) -> str | None:
        """Why more rounds would not go on as if they had been asked for at first."""
        schedule = self.job.train.schedule
        if self.blueprint.spans_the_run:
            return "the module reads the length of the run from its trainer; give it a fixed one"
        if schedule.spans_the_run:
            key = f"`{schedule.unit}s`"
            return f"the schedule is spread over the run; give it a length of its own as {key}"
        return None

    @property
    def sites(self) -> list[str]:
        return self.job.data.sites or [POOL]

    def blobs(self) -> set[Blob]:
        shards = chain(self.clients.values(), *self.held_out.values())
        return {*self.blueprint.blobs(), *(blob for shard in shards for blob in shard.blobs())}


class Head(_Stored):
    """The last commit. Round 0 holds the initial weights."""

    round: int
    weights: Blob
    patch: Patch | None = None
    server_state: Blob | None = None
    shared: Blob | None = None
    # Fixed here, so that a resumed round makes the same tasks and finds their spooled results.
    clients_per_task: int = 1
    # Under client-level privacy, it draws the next round's clients. It never leaves the store.
    sampling_key: str = Field(default_factory=new_key, repr=False)

    def blobs(self) -> set[Blob]:
        named = self.weights, self.server_state, self.shared, self.patch and self.patch.blob
        return {blob for blob in named if isinstance(blob, Blob)}


class ClientProgress(_Stored):
    steps: int = 0
    state: Blob | None = None


class Commit(_Stored):
    head: Head
    record: Record
    clients: dict[str, ClientProgress] = Field(default_factory=dict)
