"""A site's own file. docs/sites.md describes each key."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, SecretStr, ValidationInfo, model_validator

from fedq_protos.forms import Policy
from fedq_protos.names import POOL, SiteName
from fedq_protos.settings import Settings, beside_the_file
from fedq_protos.sources import FilePath, Source

Secret = Annotated[SecretStr, Field(strict=False)]


def _folder_or_url(place: str, info: ValidationInfo) -> str:
    return place if "://" in place else beside_the_file(place, info)


class SiteDataset(Source):
    # Examples without labels, for `fedq predict`.
    predict: FilePath | None = None

    @property
    def files(self) -> dict[str, list[str]]:
        return super().files | ({"predict": [self.predict]} if self.predict else {})

    @model_validator(mode="after")
    def _has_examples(self) -> Self:
        if bool(self.files) == bool(self.factory):
            raise ValueError("give files, such as `train`, or else `factory`")
        return self


class Site(Settings):
    name: SiteName = POOL
    broker: Secret | None = None
    state: Annotated[str, AfterValidator(_folder_or_url)] = Field("state", validate_default=True)
    state_options: dict[str, Secret] = Field(default_factory=dict)
    datasets: dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], SiteDataset] = Field(
        default_factory=dict
    )
    policy: Policy = Policy()

    @property
    def is_private(self) -> bool:
        return self.name != POOL

    @model_validator(mode="after")
    def _the_pool_keeps_nothing(self) -> Self:
        keys = sorted(self.model_fields_set & {"datasets", "state", "state_options"})
        if keys and not self.is_private:
            raise ValueError(f"`{keys[0]}` is for a private site; give this one a `name`")
        return self
