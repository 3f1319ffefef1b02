"""What a run starts from, and where it stands after each commit. Stored as JSON."""

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from fedq_protos.job import Job
from fedq_protos.tasks import Blob, Recipe, Shard

# One line of history.jsonl.
Record = dict[str, JsonValue]


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class Plan(_Stored):
    """A job, with its model and data turned into blobs."""

    job: Job
    # Hashes of the files and the code that the job names, by the key that names them.
    sources: dict[str, str]
    recipe: Recipe
    parameters: list[str]
    aliases: dict[str, str]
    clients: dict[str, Shard]
    held_out: dict[str, Shard]

    def blobs(self) -> set[Blob]:
        shards = {shard.blob for shard in (*self.clients.values(), *self.held_out.values())}
        return shards | ({self.recipe.frozen} if self.recipe.frozen else set())


class Head(_Stored):
    """The last commit. Round 0 holds the initial weights."""

    round: int
    weights: Blob
    # Fixed here, so that a resumed round makes the same tasks and finds their spooled results.
    clients_per_task: int = 1

    def blobs(self) -> set[Blob]:
        return {self.weights}


class ClientProgress(_Stored):
    steps: int = 0
    state: Blob | None = None


class Commit(_Stored):
    head: Head
    record: Record
    clients: dict[str, ClientProgress] = Field(default_factory=dict)
