"""What a tenant has borrowed in the past, as its VirtualCluster's status keeps it."""

import math
from contextlib import suppress

from berth.model.errors import BadInput
from berth.model.quantity import format_time
from berth.model.tenant import PastUse
from berth.translate.objects.core import seconds
from berth.translate.objects.virtual_cluster import FairShareStatus, VirtualCluster

_HOUR = 3600


def read_past_use(item: VirtualCluster) -> PastUse | None:
    """A status that has been spoilt must not keep a team from its guarantees, so it only starts the count again."""
    stored = item.status.fair_share if item.status else None
    with suppress(BadInput):
        if stored and 0 <= stored.borrowed_device_hours * _HOUR < math.inf:
            return PastUse(stored.borrowed_device_hours * _HOUR, seconds(stored.at))
    return None


def write_past_use(past: PastUse) -> FairShareStatus | None:
    hours = round(past.device_seconds / _HOUR, 3)
    return FairShareStatus(hours, format_time(past.at)) if hours else None
