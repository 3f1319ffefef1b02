"""What `fedq.connect` tells the process of an embedded service."""

from fedq._api.embedded import HostSettings


class TrackedHostSettings(HostSettings):
    mlflow: str | None
