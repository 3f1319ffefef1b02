"""The messages between a worker and its trainer, over a socket that only they share."""

import struct
from functools import lru_cache
from pathlib import Path
from typing import Literal, get_args

from pydantic import Field

from fedq_common.audit import LedgerState
from fedq_protos.forms import Policy
from fedq_protos.names import POOL, Blob
from fedq_protos.reports import Environment, Outcome
from fedq_protos.secure import SecureSettings
from fedq_protos.secure_steps import SecureStep
from fedq_protos.site import Site, SiteDataset
from fedq_protos.surveys import Survey
from fedq_protos.tasks import Patch, Task
from fedq_protos.wire import Message, encode

LENGTH = struct.Struct("<I")
AnyRequest = Task | SecureStep | Survey

# Ways to train, the slowest first: plain steps, a captured graph, and graphs side by side.
Tier = Literal["eager", "graph", "lanes"]
TIERS: tuple[Tier, ...] = get_args(Tier)


class StoreAddress(Message):
    place: str
    options: dict[str, str] = Field(repr=False)

    @classmethod
    def of(cls, site: Site) -> "StoreAddress":
        options = {key: value.get_secret_value() for key, value in site.state_options.items()}
        return cls(place=site.state, options=options)


@lru_cache  # Parsing a path takes longer than looking whether its file is there.
def _blobs_in(scratch: str) -> Path:
    return Path(scratch, "blobs")


class Setup(Message, wire_type="Setup"):
    device: str
    lanes: int | None = None  # None for as many as fit
    # The highest that it may try to earn on a GPU.
    tier: Tier = "lanes"
    # An earlier trainer has earned it on this device.
    is_proven: bool = False
    # A private site's. Its ledgers are kept by the trainer, since accounting needs torch.
    store: StoreAddress | None = None
    site: str = POOL
    key: str | None = None
    secure_aggregation: SecureSettings | None = None
    policy: Policy = Policy()
    datasets: dict[str, SiteDataset] = Field(default_factory=dict)
    import_folders: list[str] = Field(default_factory=list)
    cache_bytes: int
    scratch: str
    log_level: str

    @property
    def blobs(self) -> Path:
        return _blobs_in(self.scratch)

    def path(self, blob: Blob) -> Path:
        return self.blobs / blob.sha256

    @property
    def incoming(self) -> Path:
        """A blob that is not yet known to be whole."""
        return Path(self.scratch, "incoming")

    @property
    def outbox(self) -> Path:
        return Path(self.scratch, "outbox")


class GpuMemory(Message):
    """In bytes, as torch's allocator in the trainer counts them."""

    device: str
    allocated: int
    reserved: int
    capacity: int


class Checking(Message, wire_type="Checking"):
    """Sent before each stage of the self-check, so that a crash or a hang can be put down to it."""

    tier: Tier
    device: str
    versions: str


class CheckFailed(Message, wire_type="CheckFailed"):
    reason: str


class Ready(Message, wire_type="Ready"):
    environment: Environment
    device: str
    tier: Tier
    memory: GpuMemory | None = None


class Unusable(Message, wire_type="Unusable"):
    reason: str


class Order(Message, wire_type="Order"):
    """Every blob that the task names is in the `blobs` folder."""

    task: AnyRequest = Field(union_mode="left_to_right")
    tier: Tier


class Rebuild(Message, wire_type="Rebuild"):
    """Apply the patch, both of whose blobs are in the `blobs` folder, and write `incoming`."""

    patch: Patch


class Cancel(Message, wire_type="Cancel"):
    pass


class Pulse(Message, wire_type="Pulse"):
    """Another step is done."""

    memory: GpuMemory | None = None


class Done(Message, wire_type="Done"):
    """The outcome's uploads are in the `outbox` folder."""

    outcome: Outcome | None  # None for a Rebuild that went well
    # The device is in a state that only a new process gets out of.
    spent: bool = False
    ledger: LedgerState | None = None
    memory: GpuMemory | None = None


def frame(message: Message) -> bytes:
    body = encode(message)
    return LENGTH.pack(len(body)) + body
