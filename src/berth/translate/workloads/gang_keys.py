"""The keys that identify gangs. They are stored in each VirtualCluster's status, so their form must not change."""

_GATE = "gate/"


def workload_gang(kind: str, namespace: str, name: str, uid: str) -> str:
    """With the workload's UID, so that one which is deleted and created again has a new gang."""
    return f"{kind.lower()}/{namespace}/{name}/{uid}"


def workload_gang_name(key: str) -> str:
    return key.split("/")[2]


def named_gang(namespace: str, name: str) -> str:
    """Of the pods that give this name in `berth.dev/gang`, or in another scheduler's equivalent."""
    return f"gang/{namespace}/{name}"


def gate_gang(namespace: str, gate: str) -> str:
    """Of the bare pods that share one of GKE's topology gates."""
    return f"{_GATE}{namespace}/{gate}"


def is_gate_gang(key: str) -> bool:
    return key.startswith(_GATE)


def single_pod_gang(uid: str) -> str:
    return f"pod/{uid}"
