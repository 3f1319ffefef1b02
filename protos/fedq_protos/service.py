"""What a caller asks of the service, and its answers. docs/service.md has the rules of access."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fedq_protos.forms import Form
from fedq_protos.model_spec import InputSpec
from fedq_protos.names import Blob, Identifier, SiteName
from fedq_protos.privacy import Delta, PrivacySettings
from fedq_protos.reports import CHUNK_BYTES, Environment
from fedq_protos.shards import Shard
from fedq_protos.sources import Partition
from fedq_protos.surveys import Profile, Survey, SurveyOutcome
from fedq_protos.wire import Message, added

MAX_CLIENTS = 100_000
MAX_OFFERED_BLOBS = 10_000
# The only name in a tensor's file.
TENSOR = "tensor"
PLAN = "plan.json"
PREDICTIONS = "predictions.safetensors"

Name = Annotated[str, Field(max_length=200)]
Description = Annotated[str, Field(max_length=10_000)]
Epsilon = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Device = Literal["auto", "cpu", "gpu"]
RunKind = Literal["train", "test", "predict"]
RunState = Literal["running", "finished", "failed", "stopped"]


def device_kind(environment: Environment) -> Device:
    return "cpu" if environment.device.split(" ")[0] == "cpu" else "gpu"


class Info(Message):
    """What may be told of a thing that the service keeps. It never includes a hash."""

    identifier: Identifier
    owner: str
    created: float
    name: str = ""
    description: str = ""


class TensorInfo(Info, wire_type="TensorInfo"):
    dtype: str
    shape: list[NonNegativeInt]


class DatasetInfo(Info, wire_type="DatasetInfo"):
    profile: Profile
    # The dataset that this one divides among clients.
    whole: Identifier | None = None
    # The dataset whose test set this is.
    tests: Identifier | None = None
    # The lowest of those of the uploads that it was made from.
    privacy_limit: PositiveFloat | None = None
    privacy_delta: Delta | None = None


class ModelInfo(Info, wire_type="ModelInfo"):
    size: NonNegativeInt
    # The run that holds its newest checkpoint.
    run: Identifier | None = None


class FitSchedule(Message):
    """The rounds that one call of `fit` adds to a run."""

    after_round: NonNegativeInt
    epochs: PositiveInt
    # Those of the largest client.
    steps_per_epoch: PositiveInt
    steps_per_round: PositiveInt
    steps_into_epoch: NonNegativeInt = 0
    # A copy of the model is kept each time that any of these numbers of rounds has passed.
    checkpoint_intervals: list[PositiveInt] = Field(default_factory=list)


class RunInfo(Info, wire_type="RunInfo"):
    kind: RunKind
    state: RunState = "running"
    error: str | None = None
    ended: float | None = None
    model: Identifier | None = None
    # The stored datasets that it reads, by split.
    datasets: dict[str, Identifier] = Field(default_factory=dict)
    device: Device = "auto"
    round: NonNegativeInt = 0
    rounds: PositiveInt = 1
    leg: FitSchedule | None = None
    # The loss or metric that it reports, and the key of the history that holds it.
    metric: str = ""
    metric_key: str = "train_loss"
    # What its learner was made with. Only the caller reads this.
    settings: dict[str, JsonValue] = Field(default_factory=dict)


class WorkerInfo(Message):
    identifier: Identifier
    environment: Environment
    busy: bool


class SiteInfo(Message):
    name: SiteName
    queued: NonNegativeInt
    # May exceed those listed: one that is busy for another coordinator does not answer.
    connected: NonNegativeInt
    workers: list[WorkerInfo]
    lost: list[WorkerInfo] = added([])


class FitRequest(Message):
    """How far a call of `fit` goes. What is None stays as the run has it."""

    epochs: PositiveInt
    epochs_per_round: PositiveInt | None = None
    steps_per_round: PositiveInt | None = None
    checkpoint_epochs: NonNegativeInt = 0
    checkpoint_steps: NonNegativeInt = 0
    batch_size: PositiveInt | None = None
    lr: NonNegativeFloat | None = None
    stall_timeout: PositiveFloat | None = None
    # For these rounds alone. None: they are not private.
    privacy: PrivacySettings | None = None


class Call(Message):
    """A call that is sent again with the same id takes effect once."""

    id: Identifier = "unsent"


class Done(Message, wire_type="Done"):
    pass


class Pending(Message, wire_type="Pending"):
    """Send the call again to learn how it ends."""

    waiting: str | None = None


class Refusal(Message, wire_type="Refusal"):
    error: str  # the name of a class in fedq_common.errors
    reason: str


class Hello(Call, wire_type="Hello"):
    pass


class Welcome(Message, wire_type="Welcome"):
    user: str
    sites: list[SiteName]
    # The pool's workers run whatever they are sent, so there is no need to ask for their terms.
    pool_trusts: bool


class Transfer(Call):
    """Blobs move through a folder that the caller names, and that only its user can reach."""

    transfer: Identifier


class Offer(Transfer, wire_type="Offer"):
    """Answered with the Files that must be sent. The others this user has sent before."""

    blobs: Annotated[list[Blob], Field(max_length=MAX_OFFERED_BLOBS)]


class Put(Transfer, wire_type="Put"):
    blob: Blob
    position: NonNegativeInt
    data: bytes


class Get(Transfer, wire_type="Get"):
    blob: Blob
    position: NonNegativeInt
    length: Annotated[int, Field(gt=0, le=CHUNK_BYTES)] = added(CHUNK_BYTES)


class Piece(Message, wire_type="Piece"):
    data: bytes


class EndTransfer(Transfer, wire_type="EndTransfer"):
    pass


class Files(Message, wire_type="Files"):
    blobs: dict[str, Blob]


class KeepTensor(Transfer, wire_type="KeepTensor"):
    blob: Blob


class Limit(Message):
    privacy_limit: Epsilon | None = None
    privacy_delta: Delta | None = None


class KeepDataset(Transfer, Limit, wire_type="KeepDataset"):
    blob: Blob
    name: Name
    description: Description
    tests: Identifier | None = None


class ModelPackage(Message):
    """A model as its submitter's SDK can rebuild it."""

    form: Form
    weights: list[Blob]
    aliases: dict[str, str]
    # None where the form was chosen with no data at hand, and so is not meant for workers.
    casting: InputSpec | None = None

    def blobs(self) -> list[Blob]:
        return [*self.form.blobs(), *self.weights]


class KeepModel(Transfer, wire_type="KeepModel"):
    parcel: ModelPackage
    name: Name
    description: Description


class AddToModel(Transfer, wire_type="AddToModel"):
    """Keep these blobs for as long as the model, for its runs to name."""

    model: Identifier
    blobs: list[Blob]


class TensorName(Message):
    """A stored tensor, or one column of a dataset."""

    item: Identifier
    column: Name = TENSOR


class Convert(Call, wire_type="Convert"):
    tensor: TensorName
    dtype: Name


class Join(Call, Limit, wire_type="Join"):
    inputs: Annotated[list[TensorName], Field(min_length=1)]
    labels: TensorName
    name: Name
    description: Description
    tests: Identifier | None = None


class Federate(Call, wire_type="Federate"):
    dataset: Identifier
    clients: Annotated[int, Field(gt=0, le=MAX_CLIENTS)]
    partition: Partition
    seed: Annotated[int, Field(ge=0, lt=2**63)]


class Delete(Call, wire_type="Delete"):
    kind: Literal["data", "model", "run"]
    identifier: Identifier


class Describe(Call, wire_type="Describe"):
    """Answered with a DatasetInfo or ModelInfo."""

    kind: Literal["dataset", "model"]
    identifier: Identifier


class FindTestSet(Call, wire_type="FindTestSet"):
    """Answered with a Listing of the newest test set linked to the dataset, if there is one."""

    dataset: Identifier


class AskBudget(Call, wire_type="AskBudget"):
    """Answered with a Balance."""

    dataset: Identifier


class ListAll(Call, wire_type="ListAll"):
    kind: Literal["datasets", "models", "runs"]
    skip: NonNegativeInt = 0


class Listing(Message, wire_type="Listing"):
    datasets: list[DatasetInfo] = Field(default_factory=list)
    models: list[ModelInfo] = Field(default_factory=list)
    runs: list[RunInfo] = Field(default_factory=list)
    more: bool = False


class Export(Transfer, wire_type="Release"):
    """Put Files in the transfer's folder, to be fetched with Get."""

    what: Literal["dataset", "parcel", "weights", "outputs", "predictions", "best", "plan"]
    identifier: Identifier
    # Of "weights": a kept checkpoint, in place of the newest.
    round: PositiveInt | None = None


class Exported(Files, wire_type="Released"):
    parcel: ModelPackage | None = None
    # The service heeds the length of a Get.
    has_any_chunks: bool = added(False)


class Launch(Transfer):
    """Answered with a RunInfo."""

    # JSON with a plan and its head. The service fills in the shards of `datasets`.
    start: Blob
    name: Name
    model: Identifier | None = None
    datasets: dict[Literal["train", "test", "validation"], Identifier] = Field(default_factory=dict)
    device: Device = "auto"


class StartTraining(Launch, wire_type="StartTraining"):
    pace: FitRequest | None = None
    settings: dict[str, JsonValue] = Field(default_factory=dict)


class StartInference(Launch, wire_type="StartInference"):
    """With the model's newest checkpoint, or with `start` if it has none."""

    kind: Literal["test", "predict"]
    # The examples, unless they are the stored dataset "test".
    shards: list[Shard] = Field(default_factory=list)
    metric: Name | None = None
    batch_size: PositiveInt
    stall_timeout: PositiveFloat
    metric_epsilon: Epsilon | None = None
    metric_epsilon_per_batch: Epsilon | None = None


class Resume(Call, wire_type="Resume"):
    """Without a request, go on to where the run was meant to end."""

    run: Identifier
    pace: FitRequest | None = None
    device: Device | None = None


class ResumeChanged(Resume, wire_type="ResumeChanged"):
    """A call of its own, so that an earlier service refuses it and does not pass over these."""

    # By a key of WAITING_KEYS.
    waiting: dict[str, JsonValue]


class Stop(Call, wire_type="Stop"):
    run: Identifier


class GetStatus(Call, wire_type="Look"):
    run: Identifier
    # How many lines of the history the caller has.
    known: NonNegativeInt = 0


class RunStatus(Message, wire_type="Standing"):
    run: RunInfo
    history: list[dict[str, JsonValue]]
    more: bool = False
    checkpoints: list[int] = Field(default_factory=list)
    # Why it is not moving, in words.
    waiting: str | None = None
    # None of its tasks is with a worker.
    queued: bool = False
    # Changes whenever a worker is heard from.
    pulse: int = 0
    # The number of times that a worker gave up on a step that did not end.
    stalls: int = 0


class AskSites(Call, wire_type="AskSites"):
    sites: Annotated[list[SiteName], Field(min_length=1)]
    question: Survey
    deadline: PositiveFloat | None = added(None)


class Answers(Message, wire_type="Answers"):
    by_site: dict[SiteName, SurveyOutcome]


class ListOffers(Call, wire_type="ListOffers"):
    pass


class Offers(Message, wire_type="Offers"):
    """By private site, the names of its datasets."""

    by_site: dict[SiteName, list[str]]


class ListWorkers(Call, wire_type="CallRoll"):
    pass


class WorkerList(Message, wire_type="Roll"):
    sites: list[SiteInfo]
