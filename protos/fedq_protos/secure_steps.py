"""The steps of secure aggregation that read no data, and what sites answer to them."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from fedq_protos.names import Blob, SiteName
from fedq_protos.secure import Charter, Cohort, Hex
from fedq_protos.tasks import UPDATE_UPLOAD, Request
from fedq_protos.wire import Message


class Join(Message):
    kind: Literal["join"] = "join"
    charter: Charter


class Mask(Message):
    kind: Literal["mask"] = "mask"
    cohort: Cohort
    # Those that a round of training began with.
    weights: Blob | None
    upload_bytes: NonNegativeInt


class Open(Message):
    kind: Literal["open"] = "open"
    cohort: Cohort
    # Each member's envelope for this site.
    envelopes: dict[SiteName, Hex]


class SecureStep(Request, wire_type="SecureStep"):
    step: Annotated[Join | Mask | Open, Field(discriminator="kind")]

    @property
    def kind(self) -> str:
        return self.step.kind

    def blobs(self) -> list[Blob]:
        return [self.step.weights] if isinstance(self.step, Mask) and self.step.weights else []

    def upload_limits(self) -> dict[str, int]:
        return {UPDATE_UPLOAD: self.step.upload_bytes} if isinstance(self.step, Mask) else {}
