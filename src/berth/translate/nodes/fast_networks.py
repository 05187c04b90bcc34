"""The fast networks between nodes, which a pod gets only by asking."""

import re
from functools import lru_cache

NVLINK_CHANNEL_DRIVER = "compute-domain.nvidia.com"
RDMA_ATTRIBUTE = "dra.net/rdma"

_RESOURCES = re.compile(r"rdma|roce(?![a-z])|infiniband|mlnx|/hostdev$|/efa$|[/_-]ib[0-9]*$", re.IGNORECASE)


@lru_cache(maxsize=1024)
def is_fast_network(resource: str) -> bool:
    """Administrators name these themselves, so this goes by the customary words."""
    return "/" in resource and not resource.endswith(".IP") and bool(_RESOURCES.search(resource))
