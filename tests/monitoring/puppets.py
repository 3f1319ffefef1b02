from torch import nn

from support.zoo import Puppet


class PrivatePuppet(Puppet):
    """Without the BatchNorm that a private run refuses."""

    def __init__(self, stage):
        super().__init__(stage)
        self.net = nn.Linear(6, 3)


PRIVATE_PUPPET = f"{__name__}:{PrivatePuppet.__name__}"
