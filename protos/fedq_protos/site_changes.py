"""How `fedq site add` and `fedq site remove` tell the service, whether or not it is running."""

from fedq_protos.names import SiteName
from fedq_protos.wire import Message

# They wait in the task queue of this name. No site's name has a dot, so only a broker user with
# full rights can reach it.
SITE_CHANGES = "service.sites"


class SiteChange(Message, wire_type="SiteChange"):
    site: SiteName
    is_served: bool
