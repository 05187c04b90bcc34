"""The nodes and pods that an autoscaler must leave alone."""

from collections.abc import Iterable, Iterator

from berth.cache.cluster import Cluster
from berth.cache.owners import is_placeholder
from berth.translate.nodes.protection import SET_BY_BERTH, node_changes, pod_changes
from berth.translate.objects.core import Node, Pod
from berth.translate.workloads.pod_info import PodInfo

_DOWN = "node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"


def outdated_nodes(cluster: Cluster, binding: Iterable[str] = ()) -> list[tuple[Node, dict[str, str | None]]]:
    """Each with the change to its annotations, and those to protect first. `binding` has pods that await volumes."""
    engine, changes = cluster.engine, []
    kept = engine.kept_nodes() | {each.node for each in map(engine.assignment, binding) if each}
    for name, node in cluster.nodes.items.items():
        if name in kept or SET_BY_BERTH in node.metadata.annotations:
            # A node that is down keeps no promise, and an autoscaler must be free to replace it.
            protect = name in kept and not any(taint.key in _DOWN for taint in node.spec.taints)
            if change := node_changes(node.metadata.annotations, protect=protect):
                changes.append((node, change))
    return sorted(changes, key=lambda each: None in each[1].values())


def outdated_pods(cluster: Cluster) -> Iterator[tuple[Pod, dict[str, str]]]:
    """Members get their annotations as they are bound, unless their gang had no others then."""
    for members in cluster.pods.gangs.values():
        for uid, info in members.items():
            is_running = info.gang_name and info.pod.spec.node_name and info.active and not is_placeholder(uid)
            if is_running and (change := protection_of(cluster, info)):
                yield info.pod, change


def protection_of(cluster: Cluster, info: PodInfo) -> dict[str, str]:
    """The annotations that the pod lacks, if to drain it would stop other pods too."""
    has_others = len(cluster.pods.gangs.get(info.gang, ())) > 1 or cluster.engine.optional_members(info.gang)
    return pod_changes(info.pod.metadata.annotations) if has_others else {}
