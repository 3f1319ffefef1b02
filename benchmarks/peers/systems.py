"""The columns of the table."""

from peers.driver import Driver
from peers.fedq_side import Fedq
from peers.flower_side import FlowerFastPath, FlowerSuperLink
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
SYSTEMS = PEERS | OURS
