"""A short stand-in for a gang's key, for a status that has too many gangs to name. It is stored, so must not change."""

from hashlib import blake2s

DIGEST_BYTES = 5
"""Few enough that a gang for each of the 150,000 pods that Kubernetes supports fits in one object."""


def gang_digest(key: str) -> str:
    """A key always has a slash. A digest has none, and is its own digest."""
    return blake2s(key.encode(), digest_size=DIGEST_BYTES).hexdigest() if "/" in key else key
