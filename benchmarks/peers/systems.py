"""The columns of the table."""

from peers.driver import Driver
from peers.fedq_side import Fedq, FedqAtSites
from peers.floor_side import BareAioPika
from peers.flower_side import FlowerFastPath, FlowerSecAggPlus, FlowerSuperLink
from peers.nvflare_side import NvFlare

PEERS: dict[str, Driver] = {
    "flower": FlowerSuperLink(),
    "flower-fast": FlowerFastPath(),
    "nvflare": NvFlare(),
}
OURS: dict[str, Driver] = {
    "fedq": Fedq(shared_folder=False),
    "fedq-store": Fedq(shared_folder=True),
}
FLOOR = "bare"
SYSTEMS = PEERS | OURS | {FLOOR: BareAioPika()}
AT_SITES: dict[str, Driver] = {
    "fedq-sites": FedqAtSites(is_masked=False),
    "fedq-masked": FedqAtSites(is_masked=True),
    "flower-secagg": FlowerSecAggPlus(),
}
DRIVERS = SYSTEMS | AT_SITES
