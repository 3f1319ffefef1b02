"""The three forms in which a model reaches a worker, and a site's rules about them."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, JsonValue

from fedq_protos.names import Blob, Code, importable
from fedq_protos.secure import SiteLimits
from fedq_protos.settings import Settings
from fedq_protos.wire import Message, added

FormName = Literal["recipe", "graph", "code"]


class Likeness(Message):
    """What a model is like apart from its weights' values. A `*` in a name stands for a number."""

    # Of the libraries that its layers come from.
    versions: dict[str, str]
    # Hashes of how they are named, tied and frozen.
    weights: dict[str, str]
    # The layers' plain attributes.
    numbers: dict[str, list[float]]
    # Two means of each buffer that the state dict leaves out.
    tables: dict[str, Annotated[list[float], Field(min_length=2, max_length=2)]]
    # The keys of a transformers recipe's config that have their default values.
    defaults: list[str] = Field(default_factory=list)


class RecipeForm(Message):
    """A factory that the worker imports, and its arguments."""

    kind: Literal["recipe"] = "recipe"
    factory: Code
    args: dict[str, JsonValue]
    # Of the job's own model, for a worker that has other versions of the libraries.
    likeness: Likeness | None = added(None)
    # The job's model.freeze, to apply to what is built.
    freeze: list[str] = added([])

    def __eq__(self, other: object) -> bool:
        """The likeness only checks what is built, so with or without it the recipe is the same."""
        is_recipe = isinstance(other, RecipeForm)
        return is_recipe and vars(self) | {"likeness": None} == vars(other) | {"likeness": None}

    def blobs(self) -> list[Blob]:
        return []


class GraphForm(Message):
    """Exported ATen operators, as data."""

    kind: Literal["graph"] = "graph"
    program: Blob
    # Listed here so that a worker can refuse before it fetches the program.
    operators: list[str]

    def blobs(self) -> list[Blob]:
        return [self.program]


class CodeForm(Message):
    """A module whose loading runs its author's code."""

    kind: Literal["code"] = "code"
    format: Literal["torchscript", "pickle"]
    module: Blob
    # Such as "3.12", for a pickle: its bytecode runs on no other version.
    python: str | None = None

    def blobs(self) -> list[Blob]:
        return [self.module]


Form = Annotated[RecipeForm | GraphForm | CodeForm, Field(discriminator="kind")]


def _operator(name: str) -> str:
    namespace, _, operator = name.partition(".")
    if namespace != "aten" or not operator.isidentifier():
        raise ValueError(f"{name!r} must name one operator in full, such as 'aten.linalg_det'")
    return name


class Policy(Settings):
    """What a site's operator lets a job run."""

    models: list[FormName] = Field(default=["recipe", "graph"])
    # Factories and other functions, besides torchvision's and transformers' own builders.
    allow: list[Annotated[str, AfterValidator(importable)]] = Field(default_factory=list)
    # ATen operators, besides the usual ones.
    operators: list[Annotated[str, AfterValidator(_operator)]] = Field(default_factory=list)
    # No statistic or level leaves the site for fewer rows.
    min_count: Annotated[int, Field(ge=1)] = added(10)


class PolicyReport(Message):
    """A site's policy as it answers a coordinator that is choosing a form."""

    models: list[str]
    allow: list[str]
    operators: list[str]
    # Factories that it allows but cannot use, for lack of a package or of this version, and why.
    unavailable: dict[str, str] = Field(default_factory=dict)
    secure_aggregation: SiteLimits | None = added(None)
