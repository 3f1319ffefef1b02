"""The classes that NVFlare's server builds from its job."""

import workload
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.app_event_type import AppEventType
from torch import nn
from trial_link import MODEL, Stopwatch


class Model(nn.Module):
    """NVFlare takes a class, not a function."""

    def __init__(self) -> None:
        super().__init__()
        self.inner = workload.build(MODEL)


class RoundTimer(FLComponent):
    """FedAvg's last step in a round is to save the model."""

    def __init__(self) -> None:
        super().__init__()
        self._stopwatch = Stopwatch()

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == AppEventType.AFTER_LEARNABLE_PERSIST:
            self._stopwatch.end_round()
