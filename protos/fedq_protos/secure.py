"""The parts of secure aggregation's messages. fedq_common/secure has the protocol."""

import base64
import binascii
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from fedq_protos.names import Identifier, Sha256, SiteName
from fedq_protos.settings import Settings
from fedq_protos.wire import Message

ABILITY = "secure_aggregation"
KEY_PREFIX = "ed25519:"
FEWEST_SITES = 3

Hex = Annotated[str, Field(pattern=r"^([0-9a-f]{2}){1,64}$")]
Purpose = Literal["train", "test", "validation", "statistics"]


def public_key(text: str) -> str:
    try:
        raw = base64.b64decode(text.strip().removeprefix(KEY_PREFIX), validate=True)
    except (binascii.Error, ValueError):
        raw = b""
    if len(raw) != 32 or not text.strip().startswith(KEY_PREFIX):
        raise ValueError(f"a public key is the whole line that `fedq key` prints, {KEY_PREFIX}...")
    return KEY_PREFIX + base64.b64encode(raw).decode()


class SecureSettings(Settings):
    """A site's [secure_aggregation]."""

    min_sites: Literal["all"] | int
    # Sites that may help the coordinator.
    colluders: NonNegativeInt = 1
    required: bool = True
    peers: dict[SiteName, Annotated[str, AfterValidator(public_key)]]

    @model_validator(mode="after")
    def _hides_a_site(self) -> Self:
        if self.min_sites != "all" and self.min_sites < (least := fewest_sites(self.colluders)):
            raise ValueError(f'`min_sites` must be "all" or at least {least}')
        if len(set(self.peers.values())) < len(self.peers):
            raise ValueError("two of the `peers` have the same key, but each site needs its own")
        return self


def fewest_sites(colluders: int) -> int:
    """Less the colluders, a sum must still be of two sites."""
    return max(FEWEST_SITES, colluders + 2)


class SiteLimits(Message):
    """What a site tells a coordinator of those settings."""

    min_sites: Literal["all"] | PositiveInt
    colluders: NonNegativeInt
    required: bool
    peers: list[SiteName]


class Charter(Message):
    """What all the sites of a run agree to, once."""

    run: Identifier
    dataset: str | None
    # Each site's clients.
    sites: dict[SiteName, list[str]]
    # The fewest with examples in any sum.
    min_sites: PositiveInt
    # How many must open a sum.
    quorum: PositiveInt


class SignedKey(Message):
    """A site's X25519 key for one run, signed together with the charter."""

    key: Hex
    signature: Hex


class Slot(Message):
    """A site helps to open one sum for each."""

    run: Identifier
    round: NonNegativeInt
    purpose: Purpose


class Masking(Message):
    """On a task whose result is to stay at the site, until it is summed."""

    slot: Slot
    # Of the model's tensors, those that are not buffers.
    parameters: list[str] = Field(default_factory=list)
    # Under client-level privacy, the longest that a client's change may be.
    clip: PositiveFloat | None = None


class Receipt(Message):
    """All that leaves a site of one client's result, before it is masked."""

    site: SiteName
    client: str
    examples: NonNegativeInt
    nonce: Hex
    # No parameter has changed by more than 1.
    is_narrow: bool
    # A hash of all that the task had in common with the other sites' tasks.
    terms: Sha256
    # The names of its losses, scores or statistics, and how many numbers each has.
    figures: dict[str, Annotated[int, Field(gt=0, le=2**20)]]


class Cohort(Message):
    """Whose results one sum is of."""

    charter: Charter
    keys: dict[SiteName, SignedKey]
    slot: Slot
    receipts: list[Receipt]

    @property
    def members(self) -> list[str]:
        return sorted({each.site for each in self.receipts})
