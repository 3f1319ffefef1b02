"""A site's own file. docs/sites.md describes each key."""

from itertools import combinations, product
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    SecretStr,
    ValidationInfo,
    model_validator,
)

from fedq_protos.forms import Policy
from fedq_protos.names import POOL, SiteName
from fedq_protos.privacy import Delta
from fedq_protos.secure import SecureSettings
from fedq_protos.settings import Settings, beside_the_file
from fedq_protos.sources import FilePath, Iid, Location, Source

Secret = Annotated[SecretStr, Field(strict=False)]
DatasetName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


def _folder_or_url(place: str, info: ValidationInfo) -> str:
    return place if "://" in place else beside_the_file(place, info)


def _comma_separated(given: object) -> object:
    urls = given if isinstance(given, list) else [given]
    if given is not None and not all(isinstance(each, str) for each in urls):
        raise ValueError("should be a URL in quotes, or a list of them")  # and shows no password
    return ",".join(given) if isinstance(given, list) else given


class SiteDataset(Source):
    # Examples without labels, for `fedq predict`.
    predict: FilePath | None = None
    privacy_limit: PositiveFloat | None = None
    privacy_delta: Delta | None = None
    # The dataset whose budget this one shares.
    privacy_ledger: DatasetName | None = None
    # On a GPU, one record can make a task fail, so a limited dataset is otherwise kept off it.
    privacy_allows_gpu: bool = False

    def seed_for(self, job_seed: int) -> int:
        """Under a limit, no job has a say in which client a record belongs to."""
        return 0 if self.privacy_limit else job_seed

    def overlaps(self, other: "SiteDataset") -> bool:
        ours, theirs = (
            [Path(path).resolve() for paths in each.files.values() for path in paths]
            for each in (self, other)
        )
        same_factory = self.factory and (self.factory, self.args) == (other.factory, other.args)
        return bool(same_factory) or any(
            a.is_relative_to(b) or b.is_relative_to(a) for a, b in product(ours, theirs)
        )

    @property
    def files(self) -> dict[str, list[Location]]:
        return super().files | ({"predict": [self.predict]} if self.predict else {})

    @model_validator(mode="after")
    def _has_examples(self) -> Self:
        if bool(self.files) == bool(self.factory):
            raise ValueError("give files, such as `train`, or else `factory`")
        if self.clients and not (self.train or self.factory):
            raise ValueError("`clients` divides `train`, which this dataset lacks")
        return self

    @model_validator(mode="after")
    def _gpu_key_needs_a_limit(self) -> Self:
        if self.privacy_allows_gpu and not self.privacy_limit:
            raise ValueError("`privacy_allows_gpu` is for a dataset with a `privacy_limit`")
        return self

    @model_validator(mode="after")
    def _sizes_tell_nothing(self) -> Self:
        if self.privacy_limit and not isinstance(self.partition, Iid | None):
            raise ValueError(
                "clients' sizes leave the site, and with this `partition` they count its labels; "
                "under a `privacy_limit` it must be iid"
            )
        if self.privacy_limit and (reason := next(self.privacy_objections(self.reading), None)):
            raise ValueError(f"under a `privacy_limit`, {reason}")
        if self.privacy_limit and self.missing == "drop":
            raise ValueError(
                'under a `privacy_limit`, missing = "drop" would let a job count the missing cells '
                "by the sizes that leave the site; remove those rows from the file"
            )
        return self


class Site(Settings):
    name: SiteName = POOL
    broker: Annotated[Secret | None, BeforeValidator(_comma_separated)] = None
    state: Annotated[str, AfterValidator(_folder_or_url)] = Field("state", validate_default=True)
    state_options: dict[str, Secret] = Field(default_factory=dict)
    datasets: dict[DatasetName, SiteDataset] = Field(default_factory=dict)
    policy: Policy = Policy()
    # The file of its signing key. With one it keeps an audit log.
    key: FilePath | None = None
    secure_aggregation: SecureSettings | None = None

    @property
    def holds_own_data(self) -> bool:
        return self.name != POOL

    @property
    def needs_conditional_writes(self) -> bool:
        return bool(self.key) or any(each.privacy_limit for each in self.datasets.values())

    @model_validator(mode="after")
    def _the_pool_keeps_nothing(self) -> Self:
        keys = sorted(self.model_fields_set & {"datasets", "state", "state_options", "key"})
        if keys and not self.holds_own_data:
            raise ValueError(f"`{keys[0]}` is for a private site; give this one a `name`")
        if self.secure_aggregation and not self.key:
            raise ValueError("[secure_aggregation] needs `key`, a file that `fedq key` makes")
        return self

    @model_validator(mode="after")
    def _records_have_one_budget(self) -> Self:
        for (name, one), (other_name, other) in combinations(self.datasets.items(), 2):
            is_shared = (one.privacy_ledger or name) == (other.privacy_ledger or other_name)
            terms = {(each.privacy_limit, each.privacy_delta) for each in (one, other)}
            both = f"the datasets {name} and {other_name}"
            if is_shared and len(terms) > 1:
                raise ValueError(
                    f"{both} share a ledger, so they need the same privacy_limit and privacy_delta"
                )
            if not is_shared and (one.privacy_limit or other.privacy_limit) and one.overlaps(other):
                raise ValueError(
                    f"{both} read the same data, so they must share one budget: give both the "
                    f'same privacy_limit, and privacy_ledger = "{one.privacy_ledger or name}"'
                )
        return self
