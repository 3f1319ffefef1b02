"""What a coordinator asks of a worker. A task is a function of the blobs it names."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from fedq_protos.names import Blob, Code, Identifier
from fedq_protos.wire import Message


class Named(Message):
    """An optimizer, strategy or the like, by name and with its arguments."""

    name: str
    args: dict[str, JsonValue] = Field(default_factory=dict)


class Casting(Message):
    """How stored examples become what the model and the loss take."""

    x_dtype: str
    y_dtype: str
    divide_by: float = 1.0


class Recipe(Message):
    """How to build the model, feed it and score it."""

    factory: Code
    args: dict[str, JsonValue]
    frozen: Blob | None
    # The initial values of the layers that each client keeps for itself.
    personal: Blob | None = None
    loss: Code | str
    casting: Casting


class Shard(Message):
    """Examples: a blob with the tensors x and y."""

    blob: Blob
    rows: NonNegativeInt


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

    def shards(self) -> list[Blob]:
        return [each.shard.blob for each in self.clients]

    def states(self) -> dict[str, Blob]:
        return {each.client: each.state for each in self.clients if each.state}


class Evaluate(Message):
    """Score the weights on held-out examples."""

    kind: Literal["evaluate"] = "evaluate"
    shard: Shard
    batch_size: PositiveInt
    # Whose personal layers to score with.
    client: str | None = None
    state: Blob | None = None

    def shards(self) -> list[Blob]:
        return [self.shard.blob]

    def states(self) -> dict[str, Blob]:
        return {self.client: self.state} if self.client and self.state else {}


class TaskHeader(Message):
    """The fields that no version may change, so that any worker can refuse any task."""

    id: Identifier
    inbox: Identifier


class Task(TaskHeader):
    run: Identifier
    round: NonNegativeInt
    # Abilities without which a worker, ignoring fields it does not know, would do the wrong work.
    needs: list[str] = Field(default_factory=list)
    seed: int
    threads: PositiveInt
    stall_timeout: PositiveFloat
    recipe: Recipe
    weights: Blob
    patch: Patch | None = None
    work: Annotated[Train | Evaluate, Field(discriminator="kind")]

    @property
    def clients(self) -> list[str]:
        if isinstance(self.work, Train):
            return [each.client for each in self.work.clients]
        return list(self.work.states())

    def blobs(self) -> list[Blob]:
        """All that a worker may fetch for this task."""
        named = [
            *(self.weights, self.patch.blob if self.patch else None),
            *(self.recipe.frozen, self.recipe.personal),
            self.work.shared if isinstance(self.work, Train) else None,
            *self.work.shards(),
            *self.work.states().values(),
        ]
        return [blob for blob in named if blob is not None]

    def log_fields(self) -> dict[str, object]:
        client = ",".join(self.clients) or None
        return {"run": self.run, "round": self.round, "task": self.id, "client": client}
