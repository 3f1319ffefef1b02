"""What a worker tells a coordinator about a task, and the answers it gets."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from fedq_protos.metrics import FIGURE_NAME
from fedq_protos.names import Blob, Identifier, Sha256, SiteName, WorkerName
from fedq_protos.secure import Hex, Receipt, SignedKey
from fedq_protos.surveys import SurveyOutcome
from fedq_protos.tasks import Totals
from fedq_protos.wire import Message, added

CHUNK_BYTES = 2 * 2**20
# The most that rides in a task or a result, or in answers where it could have had a stream.
SMALL_BYTES = 2**20
_SCALARS = str, int, float, bytes

# The standard deviation of the noise that privacy has added to a figure.
Deviation = Annotated[float, Field(ge=0, le=1e100)]
MAX_NUMBERS = 100
Numbers = Annotated[
    dict[Annotated[str, Field(pattern=f"^{FIGURE_NAME}$")], float],
    Field(max_length=2 * MAX_NUMBERS),
]


class Environment(Message):
    """What a worker says of itself. The part that is recorded decides the bits of a result."""

    fedq: str
    torch: str
    device: str
    abilities: list[str]
    # The fastest way of training that its device has proved. All give the same bits.
    tier: str | None = added(None)
    # The versions of those that recipes build with.
    libraries: dict[str, str] = added({})
    # For people. Several workers may share one.
    name: WorkerName | None = added(None)

    def as_recorded(self) -> str:
        return self.model_dump_json(exclude={"tier", "name"})

    def label(self, worker: str) -> str:
        return f"{self.name} ({worker})" if self.name else worker

    def log_fields(self, worker: str) -> dict[str, str | None]:
        return {"worker": worker, "worker_name": self.name}


class Report(Message):
    task: Identifier
    worker: Identifier

    def upload_name(self, upload: str) -> str:
        return f"{self.task}.{self.worker}.{upload}"


class Claim(Report, wire_type="Claim"):
    """May I start? Answered with a ClaimReply."""

    redelivered: bool
    environment: Environment
    # How many bytes its link can take along with a task.
    takes: NonNegativeInt = added(0)


class TransferProgress(Message):
    is_upload: bool
    done: NonNegativeInt
    total: NonNegativeInt
    bytes_per_second: NonNegativeInt


class Heartbeat(Report, wire_type="Heartbeat"):
    """I am still at it. Answered with a ClaimReply."""

    transfer: TransferProgress | None = added(None)
    asks_what_arrived: bool = added(False)


class ClaimReply(Message, wire_type="Verdict"):
    proceed: bool
    # The coordinator has a blob store, and it works.
    has_shelf: bool = False
    # If it was asked: by upload, the bytes from its start that are in the spool.
    arrived: dict[str, NonNegativeInt] | None = added(None)


class HandBack(Report, wire_type="HandBack"):
    """I am shutting down, through no fault of the task."""


class Fetch(Report, wire_type="Fetch"):
    """Where can I read this blob? Answered with a Location."""

    sha256: Sha256
    # A stream that was named before, and turned out to be missing or damaged.
    broken: str | None = None
    from_shelf: bool = False
    # The worker has all before this.
    position: NonNegativeInt = added(0)
    # The most bytes that an answer may hold. None if the worker takes only whole blobs.
    length: PositiveInt | None = added(None)
    avoids_streams: bool = added(False)


class Location(Message, wire_type="Location"):
    """A chunk of the blob, or where the rest is. With no field set, it is refused."""

    data: bytes | None = None
    position: NonNegativeInt = added(0)
    stream: str | None = None
    shelved: Identifier | None = None
    # It is still on its way to the blob store.
    ask_again: bool = False


class Chunk(Message, wire_type="Chunk"):
    """A piece of a blob on a stream."""

    position: NonNegativeInt
    data: bytes


class UploadChunk(Report, Chunk, wire_type="UploadChunk"):
    upload: Identifier


class Upload(Message):
    """Closes a series of chunks with what they must add up to."""

    id: Identifier
    blob: Blob


class ClientOutcome(Message):
    client: str
    examples: NonNegativeInt
    loss_sum: float
    loss_deviation: Deviation = 0
    state: Upload | None = None
    # In place of `state`, at a private site: what it now has in its own store.
    kept: Blob | None = None
    # The means of those that the user's own code has returned.
    numbers: Numbers = added({})


class TrainOutcome(Message):
    kind: Literal["trained"] = "trained"
    clients: list[ClientOutcome]
    update: Upload | None
    seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    # How many clients of one task its captured step could train side by side. 0 if it is eager.
    lanes: NonNegativeInt = added(0)


class EvaluateOutcome(Message):
    kind: Literal["scored"] = "scored"
    loss: float
    accuracy: float | None
    loss_deviation: Deviation = 0
    accuracy_deviation: Deviation = 0
    # Not if none of its labels counts, or the user's code gives no loss.
    has_loss: bool = added(True)
    # Those whose pooled value is their mean over the holders.
    numbers: Numbers = added({})
    statistics: dict[str, Totals] = added({})
    # If only the client knows.
    examples: NonNegativeInt | None = added(None)


class CountOutcome(Message):
    kind: Literal["counted"] = "counted"
    # For each output of a model with several independent ones, its 0s and then its 1s.
    counts: list[NonNegativeInt]


class PredictOutcome(Message):
    kind: Literal["predicted"] = "predicted"
    rows: NonNegativeInt
    outputs: Upload | None
    # In place of `outputs`, at a private site: the file's name in its own store.
    kept_as: str | None = None


class ReceiptOutcome(Message):
    """In place of any outcome that is to be summed under masks."""

    kind: Literal["receipt"] = "receipt"
    receipt: Receipt
    # After training, for the client's new state. It has no loss and no numbers.
    clients: list[ClientOutcome] = Field(default_factory=list)


class JoinOutcome(Message):
    kind: Literal["joined"] = "joined"
    key: SignedKey


class MaskOutcome(Message):
    kind: Literal["masked"] = "masked"
    masked: Upload
    # For each site of the charter, its share of this one's self mask.
    envelopes: dict[SiteName, Hex]


class OpenOutcome(Message):
    kind: Literal["opened"] = "opened"
    # Of each member's self mask.
    shares: dict[SiteName, Hex]


class Failed(Message):
    kind: Literal["failed"] = "failed"
    reason: str
    traceback: str | None = None
    # An error would only happen again, and a crash may not. A refusal is about this worker: its
    # policy, its version or its disk.
    cause: Literal["error", "crash", "refusal"] = "error"
    # Of a crash: no step ended within the task's stall_timeout.
    hung: bool = False

    @property
    def explained(self) -> str:
        return f"{self.reason}\n\n{self.traceback or ''}".rstrip()


Outcome = Annotated[
    TrainOutcome
    | EvaluateOutcome
    | CountOutcome
    | PredictOutcome
    | SurveyOutcome
    | ReceiptOutcome
    | JoinOutcome
    | MaskOutcome
    | OpenOutcome
    | Failed,
    Field(discriminator="kind"),
]


class Result(Report, wire_type="Result"):
    outcome: Outcome
    # The uploads that are in the blob store, under `upload_name`, and did not come as chunks.
    shelved: list[Identifier] = Field(default_factory=list)
    # Of a task that was over before it had to be claimed.
    claim: Claim | None = added(None)
    # By upload, its bytes.
    enclosed: dict[Identifier, bytes] = added({})

    def uploads(self) -> list[Upload]:
        return list(uploads_in(self.outcome))


def uploads_in(part: object) -> Iterator[Upload]:
    """Found by looking, so that no kind of outcome can hide one."""
    if isinstance(part, list | dict):
        for each in part.values() if isinstance(part, dict) else part:
            if each and not isinstance(each, _SCALARS):
                yield from uploads_in(each)
    elif isinstance(part, Upload):
        yield part
    elif isinstance(part, Message):
        yield from uploads_in(vars(part))
