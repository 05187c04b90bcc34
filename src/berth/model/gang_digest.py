"""What stands for a gang's key in a VirtualCluster's status. It is stored, so must not change."""

from hashlib import blake2s

DIGEST_BYTES = 5
"""Few enough that a gang for each of the 150,000 pods that Kubernetes supports fits in one object."""


def gang_digest(key: str) -> str:
    """A key always has a slash. A digest has none, and is its own digest."""
    return blake2s(key.encode(), digest_size=DIGEST_BYTES).hexdigest() if "/" in key else key


def nameless(key: str) -> str:
    """Without the job's name and namespace, which other teams may not learn. What has neither stays as it is.

    A workload's UID is kept, so that the key can be made again from a pod while the workload cannot be read.
    """
    if key.count("/") < 2:
        return key
    start, _, uid = key.rpartition("/")
    return gang_digest(key) if key.startswith(("gang/", "gate/")) else f"{gang_digest(start)}/{uid}"
