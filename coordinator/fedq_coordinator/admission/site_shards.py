"""From a private site's profile to its shards in a plan."""

from fedq_common.errors import InvalidInput
from fedq_protos.data import Layout
from fedq_protos.job import DataSettings
from fedq_protos.shards import AtSite, Shard
from fedq_protos.sources import HELD_OUT
from fedq_protos.surveys import Profile


def site_shards(
    site: str, data: DataSettings, profile: Profile, split: str, layout: Layout
) -> list[Shard]:
    assert data.dataset
    return [
        Shard(
            source=AtSite(
                site=site,
                dataset=data.dataset,
                split=split,
                part=part,
                reading=data.reading,
                layout=layout,
                holdout_mark=profile.holdout_mark,
            ),
            rows=rows,
        )
        for part, rows in enumerate(profile.rows.get(split, []))
    ]


def holders_at(
    site: str, data: DataSettings, profile: Profile, layout: Layout
) -> tuple[dict[str, Shard], dict[str, list[Shard]]]:
    """Its clients by name, and its held-out shards by split."""
    if not (train := site_shards(site, data, profile, "train", layout)):
        raise InvalidInput(f"site {site}: the dataset {data.dataset} has no `train`")
    names = [f"{site}.{place}" if len(train) > 1 else site for place in range(len(train))]
    held_out: dict[str, list[Shard]] = {}
    for split in HELD_OUT:
        for place, shard in enumerate(site_shards(site, data, profile, split, layout)):
            owner = names[place] if split in profile.by_client else None
            if shard.rows:
                held_out.setdefault(split, []).append(shard.model_copy(update={"owner": owner}))
    return dict(zip(names, train, strict=True)), held_out
