"""Where examples come from and how they are divided, in a job file and in a site's alike."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from fedq_protos.data import ReadOptions
from fedq_protos.names import importable
from fedq_protos.settings import LISTED, Settings, beside_the_file, named

FilePath = Annotated[str, Field(min_length=1), AfterValidator(beside_the_file)]
Importable = Annotated[str, AfterValidator(importable)]

HELD_OUT = ("test", "validation")


class Iid(Settings):
    name: Literal["iid"] = "iid"


class Dirichlet(Settings):
    name: Literal["dirichlet"] = "dirichlet"
    alpha: PositiveFloat = 0.5
    min_size: NonNegativeInt = 1


class KLabels(Settings):
    name: Literal["k_labels"] = "k_labels"
    k: PositiveInt = 2


Partition = Annotated[Iid | Dirichlet | KLabels, Field(discriminator="name"), named("iid")]


class Source(ReadOptions):
    train: Annotated[list[FilePath], LISTED] = Field(default_factory=list)
    test: FilePath | None = None
    validation: FilePath | None = None
    factory: Importable | None = None
    args: dict[str, JsonValue] = Field(default_factory=dict)
    loader_workers: NonNegativeInt = 0
    clients: PositiveInt | None = None
    partition: Partition | None = None

    @property
    def files(self) -> dict[str, list[str]]:
        """By split."""
        held_out = {split: [path] for split in HELD_OUT if (path := getattr(self, split))}
        return ({"train": self.train} if self.train else {}) | held_out

    @property
    def reading(self) -> ReadOptions:
        return ReadOptions(**{key: getattr(self, key) for key in ReadOptions.model_fields})

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        files = len(self.train)
        if files > 1 and (self.partition or self.clients not in (None, files)):
            raise ValueError(
                f"a list of {files} files is one client each; remove `clients` and `partition`"
            )
        if self.partition and not self.clients:
            raise ValueError("`partition` needs `clients`, the number of parts")
        if (self.args or self.loader_workers) and not self.factory:
            raise ValueError("`args` and `loader_workers` need `factory`")
        if self.factory:
            for key in (*self.files, *self.reading.model_dump(exclude_none=True)):
                raise ValueError(f"`{key}` is for files; a factory's datasets are used as they are")
        return self
