"""Where in a private site's store each dataset's ledger is."""

from obstore.store import ObjectStore

from fedq_common.privacy.ledger import Ledger
from fedq_protos.site import SiteDataset


def ledger_of(store: ObjectStore, name: str, dataset: SiteDataset, delta: float | None) -> Ledger:
    """`delta` counts only if the dataset sets none."""
    return Ledger(
        store,
        f"privacy/ledgers/{dataset.privacy_ledger or name}",
        limit=dataset.privacy_limit,
        delta=dataset.privacy_delta or delta,
    )
