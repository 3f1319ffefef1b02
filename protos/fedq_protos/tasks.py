"""What a coordinator asks of a worker. A task is a function of the blobs it names."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from fedq_protos.forms import Form
from fedq_protos.names import POOL, Blob, Code, Identifier, SiteName
from fedq_protos.privacy import PlannedRelease, ScoreNoise, StepNoise
from fedq_protos.shards import Shard
from fedq_protos.wire import Message, added

# How a model takes its inputs: model(a, b), model(a=a, b=b) or model({"a": a, "b": b}).
CallStyle = Literal["positional", "keywords", "dict"]
Precision = Literal["fp32", "bf16"]


class Named(Message):
    """An optimizer, strategy or the like, by name and with its arguments."""

    name: str
    args: dict[str, JsonValue] = Field(default_factory=dict)


class InputSpec(Message):
    """How stored columns become what the model and the loss take."""

    inputs: dict[str, str]  # each column's dtype
    floats: str
    divide_by: float = 1.0
    call: CallStyle = "positional"
    # For one example, where the output is a tensor. Labels are checked against it.
    output_shape: list[int] | None = None


class Arithmetic(Message):
    """How the model computes. Its weights keep their dtype and, on the wire, their layout."""

    precision: Precision = "fp32"
    channels_last: bool = False

    def needs(self) -> list[str]:
        return ["bf16"] * (self.precision == "bf16") + ["channels_last"] * self.channels_last

    def keys_in_use(self) -> list[str]:
        return [f"train.{key}" for key in self.model_dump(exclude_defaults=True)]

    def privacy_objection(self) -> str | None:
        keys = " and ".join(self.keys_in_use())
        why = "DP-SGD and noised scores run the model record by record, in its own dtype and layout"
        return f"{why}; remove {keys}" if keys else None


class ModelSpec(Message):
    """How to build the model, feed it and score it."""

    form: Form
    frozen: Blob | None
    # The initial values of the layers that each client keeps for itself.
    personal: Blob | None = None
    loss: Code | str
    # The entry of a dict or tuple that the loss takes.
    output: str | int | None = None
    casting: InputSpec
    arithmetic: Arithmetic = added(Arithmetic())

    def blobs(self) -> list[Blob]:
        return [*self.form.blobs(), *filter(None, [self.frozen, self.personal])]


class Assignment(Message):
    """One client's share of a round."""

    client: str
    position: NonNegativeInt
    shard: Shard
    batch_size: PositiveInt
    first_step: NonNegativeInt
    steps: NonNegativeInt
    state: Blob | None


class Compression(Message):
    top_k: float | None
    dtype: Literal["bf16", "int8"] | None
    error_feedback: bool


class Patch(Message):
    """Turns the weights of the round before into the current ones."""

    base: Blob
    blob: Blob


class Train(Message):
    """Train one client and upload its update, or several and upload their weighted sum."""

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

    def shards(self) -> list[Shard]:
        return [each.shard for each in self.clients]

    def states(self) -> dict[str, Blob]:
        return {each.client: each.state for each in self.clients if each.state}


class _Inference(Message):
    shard: Shard
    batch_size: PositiveInt
    # Whose personal layers to use.
    client: str | None = None
    state: Blob | None = None

    def shards(self) -> list[Shard]:
        return [self.shard]

    def states(self) -> dict[str, Blob]:
        return {self.client: self.state} if self.client and self.state else {}


class Evaluate(_Inference):
    """Score the weights on held-out examples."""

    kind: Literal["evaluate"] = "evaluate"
    privacy: ScoreNoise | None = None


class Predict(_Inference):
    """The model's output for each example. A private site keeps it; the pool uploads it."""

    kind: Literal["predict"] = "predict"


Work = Annotated[Train | Evaluate | Predict, Field(discriminator="kind")]


class TaskHeader(Message):
    """The fields that no version may change, so that any worker can refuse any task."""

    id: Identifier
    inbox: Identifier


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

    @property
    def uses_dp(self) -> bool:
        return not isinstance(self.work, Predict) and self.work.privacy is not None

    @property
    def kind(self) -> str:
        return self.work.kind

    @property
    def clients(self) -> list[str]:
        if isinstance(self.work, Train):
            return [each.client for each in self.work.clients]
        return list(self.work.states())

    def data_blobs(self) -> list[Blob]:
        return [blob for shard in self.work.shards() for blob in shard.blobs()]

    def blobs(self) -> list[Blob]:
        named = [
            *(self.weights, self.patch.blob if self.patch else None),
            *self.blueprint.blobs(),
            self.work.shared if isinstance(self.work, Train) else None,
            *self.data_blobs(),
            *(self.work.states().values() if self.site == POOL else ()),
        ]
        return [blob for blob in named if blob is not None]
