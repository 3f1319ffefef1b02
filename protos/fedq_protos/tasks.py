"""What a coordinator asks of a worker. A task is a function of the blobs it names."""

import math
from abc import ABC, abstractmethod
from functools import partial
from typing import Annotated, ClassVar, Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from fedq_protos.model_spec import ModelSpec
from fedq_protos.names import POOL, Blob, Identifier, Sha256, SiteName
from fedq_protos.privacy import PlannedRelease, ScoreNoise, StepNoise
from fedq_protos.schedules import Schedule
from fedq_protos.secure import Masking
from fedq_protos.shards import Shard
from fedq_protos.wire import Message, added

UPDATE_UPLOAD = "update"
PREDICTIONS_UPLOAD = "predictions"
# What the user's own step or loop may keep for a client, besides copies of the model.
OWN_STATE_BYTES = 2**28
_LARGEST_FLOWER_MODEL = 2**33

# The statistics behind a metric, by name. Those of several holders can be merged.
Totals = dict[str, list[int | float]]


def state_upload(position: int) -> str:
    return f"state-{position}"


class Named(Message):
    """An optimizer, strategy or the like, by name and with its arguments."""

    name: str
    args: dict[str, JsonValue] = Field(default_factory=dict)


class Assignment(Message):
    """One client's share of a round."""

    client: str
    position: NonNegativeInt
    shard: Shard
    batch_size: PositiveInt
    first_step: NonNegativeInt
    steps: NonNegativeInt
    state: Blob | None
    # Under a schedule by step: the client's optimizer steps before this round, and in the run.
    optimizer_steps_done: NonNegativeInt = added(0)
    optimizer_steps_in_all: NonNegativeInt = added(0)


class StepOptions(Message):
    clip_grad_norm: float | None = None
    accumulate: PositiveInt = 1


class Compression(Message):
    top_k: float | None
    dtype: Literal["bf16", "int8"] | None
    error_feedback: bool


class Patch(Message):
    """Turns the weights of the round before into the current ones."""

    base: Blob
    blob: Blob


class _Work(Message, ABC):
    """A kind of task. It has no defaults here, so that a new kind cannot forget to state a fact."""

    # The `kind` of its outcome.
    outcome_kind: ClassVar[str]
    # The uploads that may leave a private site. Any other that is not stored there fails the task.
    may_leave_site: ClassVar[frozenset[str]]

    @abstractmethod
    def shards(self) -> list[Shard]: ...

    @abstractmethod
    def states(self) -> dict[str, Blob]:
        """What clients have kept, by client."""

    @abstractmethod
    def blobs(self) -> dict[str, Blob]:
        """Any others that it reads, by their role in the run."""

    @abstractmethod
    def upload_limits(self, task: "Task") -> dict[str, int]:
        """The uploads that it may send, and the most bytes in each."""

    @abstractmethod
    def releases(self, split: str = "", part: int = 0) -> list[PlannedRelease]:
        """What a ledger must charge for it, on this part of a split. Empty if it is not noised."""


class Train(_Work):
    """Train one client and upload its update, or several and upload their weighted sum."""

    outcome_kind = "trained"
    may_leave_site = frozenset([UPDATE_UPLOAD])

    kind: Literal["train"] = "train"
    clients: Annotated[list[Assignment], Field(min_length=1)]
    strategy: Named
    optimizer: Named
    lr: float
    shuffle: bool
    keep_optimizer_state: bool
    compression: Compression | None = None
    shared: Blob | None = None
    privacy: StepNoise | None = None
    # Of the optimizer's groups, in their order.
    group_lrs: list[float] = added([])
    # Only one whose unit is the step. One by round is already in the rates.
    schedule: Schedule | None = added(None)
    options: StepOptions = added(StepOptions())

    def shards(self) -> list[Shard]:
        return [each.shard for each in self.clients]

    def states(self) -> dict[str, Blob]:
        return {each.client: each.state for each in self.clients if each.state}

    def blobs(self) -> dict[str, Blob]:
        return {"shared": self.shared} if self.shared else {}

    def upload_limits(self, task: "Task") -> dict[str, int]:
        # Room for a half-precision model's float32 sum, or for all that a client may keep.
        model = sum(blob.size for blob in (task.weights, task.blueprint.personal) if blob)
        states = (state_upload(each.position) for each in self.clients)
        most, own = 12 * model + 2**20, OWN_STATE_BYTES if task.blueprint.own else 0
        return {UPDATE_UPLOAD: most} | dict.fromkeys(states, most + own)

    def releases(self, split: str = "", part: int = 0) -> list[PlannedRelease]:
        if not self.privacy:
            return []
        release, loss_noise = (
            partial(PlannedRelease, split=split, part=part),
            self.privacy.loss_noise,
        )
        steps = [
            release(noise=self.privacy.noise, batch_size=each.batch_size, steps=each.steps)
            for each in self.clients
        ]
        return (
            [*steps, release(noise=loss_noise, batch_size=None, steps=1)] if loss_noise else steps
        )


class _Inference(_Work):
    shard: Shard
    batch_size: PositiveInt
    # Whose personal layers to use.
    client: str | None = None
    state: Blob | None = None

    def shards(self) -> list[Shard]:
        return [self.shard]

    def states(self) -> dict[str, Blob]:
        return {self.client: self.state} if self.client and self.state else {}

    def blobs(self) -> dict[str, Blob]:
        return {}


class Evaluate(_Inference):
    """Score the weights on held-out examples."""

    outcome_kind = "scored"
    may_leave_site = frozenset()

    kind: Literal["evaluate"] = "evaluate"
    privacy: ScoreNoise | None = None
    # With these, summed over all holders, it reads no example and only computes their metrics.
    totals: dict[str, Totals] = added({})

    def upload_limits(self, task: "Task") -> dict[str, int]:
        return {}

    def releases(self, split: str = "", part: int = 0) -> list[PlannedRelease]:
        if not self.privacy:
            return []
        noise, steps = self.privacy.noise, self.privacy.releases
        return [PlannedRelease(split=split, part=part, noise=noise, batch_size=None, steps=steps)]


class Predict(_Inference):
    """The model's output for each example. A private site keeps it; the pool uploads it."""

    outcome_kind = "predicted"
    may_leave_site = frozenset()

    kind: Literal["predict"] = "predict"

    def upload_limits(self, task: "Task") -> dict[str, int]:
        values = self.shard.rows * math.prod(task.blueprint.casting.output_shape or [])
        return {PREDICTIONS_UPLOAD: 8 * values + 2**20}

    def releases(self, split: str = "", part: int = 0) -> list[PlannedRelease]:
        return []


class CountLabels(_Inference):
    """How many examples there are of each class, to balance the loss with."""

    outcome_kind = "counted"
    may_leave_site = frozenset()

    kind: Literal["count_labels"] = "count_labels"

    def upload_limits(self, task: "Task") -> dict[str, int]:
        return {}

    def releases(self, split: str = "", part: int = 0) -> list[PlannedRelease]:
        return []


class Initialize(_Inference):
    """The weights that a Flower client begins with."""

    outcome_kind = "trained"
    may_leave_site = frozenset([UPDATE_UPLOAD])

    kind: Literal["flower_parameters"] = "flower_parameters"

    def upload_limits(self, task: "Task") -> dict[str, int]:
        return {UPDATE_UPLOAD: _LARGEST_FLOWER_MODEL}

    def releases(self, split: str = "", part: int = 0) -> list[PlannedRelease]:
        return []


Work = Annotated[Train | Evaluate | Predict | CountLabels | Initialize, Field(discriminator="kind")]


class TaskHeader(Message):
    """The fields that no version may change, so that any worker can refuse any task."""

    id: Identifier
    inbox: Identifier


class Enclosure(Message):
    """Rides beside a task's own fields, to spare round trips. An earlier worker ignores it."""

    enclosed: dict[Sha256, bytes] = Field(default_factory=dict)
    # This is its first copy. A worker may start before it claims it, and enclose the claim and
    # small uploads in its result.
    may_start: bool = False


class Request(TaskHeader):
    """Anything on a site's queue."""

    site: SiteName = POOL
    run: Identifier
    round: NonNegativeInt
    # Abilities without which a worker, ignoring fields it does not know, would do the wrong work.
    needs: list[str] = Field(default_factory=list)
    stall_timeout: PositiveFloat

    @property
    def kind(self) -> str:
        raise NotImplementedError

    @property
    def clients(self) -> list[str]:
        return []

    def blobs(self) -> list[Blob]:
        """All that a worker may fetch for this."""
        return []

    def upload_limits(self) -> dict[str, int]:
        """The uploads that a worker may send for this, and the most bytes in each."""
        return {}

    def log_fields(self) -> dict[str, object]:
        client = ",".join(self.clients) or None
        return {"run": self.run, "round": self.round, "task": self.id, "client": client}


class Task(Request, wire_type="Task"):
    seed: int
    threads: PositiveInt
    blueprint: ModelSpec
    weights: Blob
    patch: Patch | None = None
    work: Work
    # The pool's data has a privacy_limit. A private site knows this of its own.
    is_limited: bool = False
    # That its clients were drawn is a secret, so it must not show in a worker's metrics.
    is_secret: bool = False
    # All that the run will release at this site.
    planned: list[PlannedRelease] = Field(default_factory=list)
    masking: Masking | None = added(None)

    @property
    def uses_dp(self) -> bool:
        return bool(self.work.releases())

    @property
    def kind(self) -> str:
        return self.work.kind

    @property
    def clients(self) -> list[str]:
        if isinstance(self.work, Train):
            return [each.client for each in self.work.clients]
        return list(self.work.states())

    def upload_limits(self) -> dict[str, int]:
        return self.work.upload_limits(self)

    def data_blobs(self) -> list[Blob]:
        return [blob for shard in self.work.shards() for blob in shard.blobs()]

    def blobs(self) -> list[Blob]:
        named = [
            *(self.weights, self.patch.blob if self.patch else None),
            *self.blueprint.blobs(),
            *self.work.blobs().values(),
            *self.data_blobs(),
            *(self.work.states().values() if self.site == POOL else ()),
        ]
        return [blob for blob in named if blob is not None]
