"""What a coordinator asks of a worker. A task is a function of the blobs it names."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from fedq_protos.wire import Message

POOL = "pool"

# These become parts of file and queue names.
Identifier = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,63}$")]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Blob(Message):
    """Immutable bytes, named by their hash."""

    sha256: Sha256
    size: NonNegativeInt


class Code(Message):
    """A `module:name` to import, and the hash of that module's source where it has one."""

    name: str
    digest: Sha256 | None = None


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


class Train(Message):
    """Train one client and upload its update, or several and upload their weighted sum."""

    kind: Literal["train"] = "train"
    clients: Annotated[list[Assignment], Field(min_length=1)]
    strategy: Named
    optimizer: Named
    lr: float
    shuffle: bool
    keep_optimizer_state: bool

    def blobs(self) -> list[Blob | None]:
        return [blob for each in self.clients for blob in (each.shard.blob, each.state)]


class Evaluate(Message):
    """Score the weights on held-out examples."""

    kind: Literal["evaluate"] = "evaluate"
    shard: Shard
    batch_size: PositiveInt

    def blobs(self) -> list[Blob | None]:
        return [self.shard.blob]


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
    work: Annotated[Train | Evaluate, Field(discriminator="kind")]

    @property
    def clients(self) -> list[str]:
        return [each.client for each in self.work.clients] if isinstance(self.work, Train) else []

    def blobs(self) -> list[Blob]:
        named = [self.weights, self.recipe.frozen, *self.work.blobs()]
        return [blob for blob in named if blob is not None]

    def log_fields(self) -> dict[str, object]:
        client = ",".join(self.clients) or None
        return {"run": self.run, "round": self.round, "task": self.id, "client": client}
