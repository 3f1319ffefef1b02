"""Where a worker finds the examples of a task."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeInt

from fedq_protos.data import Layout, ReadOptions
from fedq_protos.names import POOL, Blob, Code
from fedq_protos.wire import Message, added


class Uploaded(Message):
    """A safetensors file of columns."""

    kind: Literal["uploaded"] = "uploaded"
    blob: Blob


class FromFactory(Message):
    """A torch Dataset, which each worker makes for itself so that its transforms stay random."""

    kind: Literal["factory"] = "factory"
    factory: Code
    args: dict[str, JsonValue]
    split: str
    part: NonNegativeInt
    # The tensor `rows`, if the client has only some of them.
    picks: Blob | None
    loader_workers: NonNegativeInt


class AtSite(Message):
    """A dataset that only its site's workers can read. A job knows its name, never its path."""

    kind: Literal["site"] = "site"
    site: str
    dataset: str
    split: str
    part: NonNegativeInt
    reading: ReadOptions
    layout: Layout
    holdout_mark: str | None = added(None)


class FlowerData(Message):
    """Whatever a Flower client reads for itself. Its shard counts as one row."""

    kind: Literal["flower"] = "flower"
    site: str
    client: str


class Shard(Message):
    source: Annotated[Uploaded | FromFactory | AtSite | FlowerData, Field(discriminator="kind")]
    rows: NonNegativeInt
    # The client whose own held-out rows these are.
    owner: str | None = added(None)

    @property
    def site(self) -> str:
        return self.source.site if isinstance(self.source, AtSite | FlowerData) else POOL

    def blobs(self) -> list[Blob]:
        match self.source:
            case Uploaded(blob=blob) | FromFactory(picks=Blob() as blob):
                return [blob]
        return []
