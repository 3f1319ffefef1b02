"""What a run starts from, and where it stands after each commit. Stored as JSON."""

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from fedq_protos.job import Job
from fedq_protos.names import Blob
from fedq_protos.tasks import Patch, Recipe, Shard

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
    parameters: list[str]  # those that are trained and shared
    aliases: dict[str, str]
    clients: dict[str, Shard]
    held_out: dict[str, Shard]

    def blobs(self) -> set[Blob]:
        shards = {shard.blob for shard in (*self.clients.values(), *self.held_out.values())}
        return shards | {blob for blob in (self.recipe.frozen, self.recipe.personal) if blob}


class Head(_Stored):
    """The last commit. Round 0 holds the initial weights."""

    round: int
    weights: Blob
    patch: Patch | None = None
    server_state: Blob | None = None
    shared: Blob | None = None
    # Fixed here, so that a resumed round makes the same tasks and finds their spooled results.
    clients_per_task: int = 1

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
