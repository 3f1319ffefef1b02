"""Where examples come from and how they are divided, in a job file and in a site's alike."""

import os.path
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    ValidationInfo,
    model_validator,
)

from fedq_protos.data import ReadOptions
from fedq_protos.names import Importable
from fedq_protos.settings import LISTED, Settings, beside_the_file, named
from fedq_protos.wire import added

FilePath = Annotated[str, Field(min_length=1), AfterValidator(beside_the_file)]


def _folder_if_there(name: str, info: ValidationInfo) -> str:
    place = beside_the_file(name, info)
    return place if os.path.isdir(place) else name  # noqa: PTH112 (Path's raises for a long name)


HubNameOrFolder = Annotated[str, Field(min_length=1), AfterValidator(_folder_if_there)]

HELD_OUT = ("test", "validation")


class ImagesAndMasks(Settings):
    images: FilePath
    masks: FilePath
    # Whether a mask is black and white. By default its folder's values decide.
    binary: bool | None = None

    def __fspath__(self) -> str:
        return self.images

    def __str__(self) -> str:
        return self.images


Location = Annotated[
    Annotated[FilePath, Tag("path")] | Annotated[ImagesAndMasks, Tag("pair")],
    Discriminator(lambda given: "pair" if isinstance(given, dict | ImagesAndMasks) else "path"),
]


class Iid(Settings):
    name: Literal["iid"] = "iid"


class Dirichlet(Settings):
    name: Literal["dirichlet"] = "dirichlet"
    alpha: PositiveFloat = 0.5
    min_size: NonNegativeInt = 1


class KLabels(Settings):
    name: Literal["k_labels"] = "k_labels"
    k: PositiveInt = 2


class ByColumn(Settings):
    name: Literal["by_column"] = "by_column"
    column: str


Partition = Annotated[Iid | Dirichlet | KLabels, Field(discriminator="name"), named("iid")]
# Only a table has columns to go by.
SourcePartition = Annotated[
    Iid | Dirichlet | KLabels | ByColumn, Field(discriminator="name"), named("iid")
]
# One for all clients, or one for each.
HeldOut = Annotated[
    Annotated[Location, Tag("one")] | Annotated[list[Location], Tag("each")],
    Discriminator(lambda given: "each" if isinstance(given, list) else "one"),
]


class Source(ReadOptions):
    train: Annotated[list[Location], LISTED] = Field(default_factory=list)
    test: HeldOut | None = None
    validation: HeldOut | None = None
    factory: Importable | None = None
    args: dict[str, JsonValue] = Field(default_factory=dict)
    loader_workers: NonNegativeInt = 0
    clients: PositiveInt | None = None
    partition: SourcePartition | None = None
    tokenizer: HubNameOrFolder | None = added(None)

    @property
    def files(self) -> dict[str, list[Location]]:
        """By split."""
        given = {split: getattr(self, split) for split in ("train", *HELD_OUT)}
        return {k: v if isinstance(v, list) else [v] for k, v in given.items() if v}

    @property
    def keys_by_client(self) -> list[str]:
        """Those that give each client held-out rows of its own."""
        lists = [f"the list in `{k}`" for k in HELD_OUT if isinstance(getattr(self, k), list)]
        return lists + ["`holdout`"] * bool(self.holdout)

    def privacy_objections(self, reading: ReadOptions) -> Iterator[str]:
        """`reading` is its own, with any keys that a job has added."""
        yield from reading.preparation.keys_that_measure
        for key in self.model_copy(update={"holdout": reading.holdout}).keys_by_client:
            yield f"{key} would score each client's own records; give one file for each split"

    @property
    def finds_mask_values(self) -> bool:
        """Then one record could change the labels of all the others."""
        places = (place for places in self.files.values() for place in places)
        return any(isinstance(each, ImagesAndMasks) and each.binary is None for each in places)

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
        if self.partition and not (self.clients or isinstance(self.partition, ByColumn)):
            raise ValueError("`partition` needs `clients`, the number of parts")
        if (self.args or self.loader_workers) and not self.factory:
            raise ValueError("`args` and `loader_workers` need `factory`")
        if self.factory:
            for key in (*self.files, *self.file_keys, *["tokenizer"] * bool(self.tokenizer)):
                raise ValueError(f"`{key}` is for files; a factory's datasets are used as they are")
        return self
