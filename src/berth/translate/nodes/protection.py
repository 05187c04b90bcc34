"""The annotations that keep cluster-autoscaler and Karpenter from removing a node or draining a pod."""

from collections.abc import Mapping

ON_NODES = "cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"
ON_PODS = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}

SET_BY_BERTH = "scheduler.berth.dev/protected-by"
"""On a Node or a pod: which of these Berth has set, separated by commas. It removes no other."""


def node_changes(annotations: Mapping[str, str], *, protect: bool) -> dict[str, str | None]:
    """The merge patch of a Node's annotations that protects or releases it. Empty if there is nothing to do."""
    recorded = annotations.get(SET_BY_BERTH, "").split(",")
    # Whoever changes a value takes that annotation over.
    ours = [key for key in ON_NODES if key not in annotations or (key in recorded and annotations[key] == "true")]
    wanted: dict[str, str | None] = dict.fromkeys(ours, "true" if protect else None)
    wanted[SET_BY_BERTH] = ",".join(ours) if protect and ours else None
    return {key: value for key, value in wanted.items() if annotations.get(key) != value}


def pod_changes(annotations: Mapping[str, str]) -> dict[str, str]:
    """What a gang's member lacks. A value that its author chose stays."""
    if not (missing := {key: value for key, value in ON_PODS.items() if key not in annotations}):
        return {}
    return missing | {SET_BY_BERTH: ",".join(sorted({*missing, *_set_on_pod(annotations)}))}


def pod_release(annotations: Mapping[str, str]) -> dict[str, None]:
    """The merge patch that takes Berth's protection from a pod."""
    return dict.fromkeys([*_set_on_pod(annotations), SET_BY_BERTH]) if SET_BY_BERTH in annotations else {}


def _set_on_pod(annotations: Mapping[str, str]) -> list[str]:
    recorded = annotations.get(SET_BY_BERTH, "").split(",")
    return [key for key, value in ON_PODS.items() if key in recorded and annotations.get(key) == value]
