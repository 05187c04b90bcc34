"""The features that a kubelet declares in its Node's status, and that a pod cannot run without."""

from collections.abc import Callable, Iterator

from berth.model.node_rules import DerivedNodeRule, Requirement
from berth.translate.objects.core import Node, PodSpec

_NEEDED_BY: dict[str, Callable[[PodSpec], bool]] = {
    "RestartAllContainersOnContainerExits": lambda spec: any(
        rule.action == "RestartAllContainers" for each in spec.all_containers for rule in each.restart_policy_rules
    ),
    "UserNamespacesHostNetworkSupport": lambda spec: spec.host_network and spec.host_users is False,
    "VolumeBindMountOptions": lambda spec: any(
        mount.bind_mount_options for each in spec.all_containers for mount in each.volume_mounts
    ),
}
"""Those that kube-scheduler infers from a spec. The others that nodes declare concern only a running pod."""


def feature_labels(node: Node) -> dict[str, str]:
    return {_label(feature): "" for feature in node.status.declared_features if feature in _NEEDED_BY}


def feature_rules(spec: PodSpec) -> Iterator[DerivedNodeRule]:
    for feature, is_needed in _NEEDED_BY.items():
        if is_needed(spec):
            yield DerivedNodeRule(f"the declared feature {feature}", ((Requirement(_label(feature), "Exists"),),))


def _label(feature: str) -> str:
    """No real label can have this key."""
    return f"declares {feature}"
