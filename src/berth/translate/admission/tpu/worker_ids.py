"""Which replica of its group a KubeRay TPU pod is in, and which host of that replica it is."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from berth.model.affinity import NAMESPACE_NAME
from berth.translate.nodes.tpu_shapes import DYNAMIC_TOPOLOGY, NODE_POOL, chips_of, workers_per_slice
from berth.translate.objects.core import Affinity, Expression, LabelSelector, Pod, PodAffinity, PodTerm
from berth.translate.workloads.operators.ray import (
    CLUSTER,
    GROUP,
    HOST_INDEX,
    OLD_REPLICA,
    REPLICA_INDEX,
    REPLICA_NAME,
    host_of,
    replica_of,
)


class WorkerId(NamedTuple):
    replica: int
    host: int


class RayGroup(NamedTuple):
    """Each counts its replicas and hosts from 0."""

    namespace: str
    cluster: str
    name: str


def tpu_group_of(pod: Pod) -> RayGroup | None:
    labels = pod.metadata.labels
    if CLUSTER in labels and GROUP in labels and any(chips_of(pod.spec)):
        return RayGroup(pod.metadata.namespace, labels[CLUSTER], labels[GROUP])
    return None


def stated_id(pod: Pod) -> WorkerId | None:
    """From KubeRay's index labels, or from what admission wrote for want of them."""
    replica = replica_of(pod)
    host = host_of(pod) if workers_per_slice(pod) > 1 else 0
    return None if replica is None or host is None else WorkerId(replica, host)


def held_ids(pods: Iterable[Pod]) -> set[WorkerId]:
    """A terminating pod still answers to its name, so it keeps its ID. One that has ended does not."""
    running = (pod for pod in pods if not pod.finished)
    return {worker for pod in running if (worker := stated_id(pod))}


def next_id(taken: Collection[WorkerId], hosts: int, replicas: int | None = None) -> WorkerId | None:
    """A replica is completed before another is begun. None if there are `replicas` already, all of them full."""
    begun = Counter(each.replica for each in taken if each.host < hosts)
    replica = min((replica for replica, size in begun.items() if size < hosts), default=None)
    if replica is None:
        if replicas is not None and len(begun) >= replicas:
            return None
        replica = next(replica for replica in count() if replica not in begun)
    return next(worker for host in range(hosts) if (worker := WorkerId(replica, host)) not in taken)


def with_replica_label(pod: Pod, replica: str) -> Pod:
    if REPLICA_INDEX in pod.metadata.labels and HOST_INDEX in pod.metadata.labels:
        return pod
    return replace(pod, metadata=replace(pod.metadata, labels={**pod.metadata.labels, OLD_REPLICA: replica}))


def with_slice_affinity(pod: Pod) -> Pod:
    """For a scheduler that knows nothing of slices: a replica takes one node pool, and has it to itself."""
    if pod.metadata.annotations.get(DYNAMIC_TOPOLOGY):  # Its slice may share a pool, or span several.
        return pod
    labels = pod.metadata.labels
    key = REPLICA_NAME if REPLICA_NAME in labels and HOST_INDEX in labels else OLD_REPLICA
    key = key if key in labels else REPLICA_INDEX
    cluster, replica = [labels[CLUSTER]], [labels[key]]

    def term(*expressions: Expression, namespaces: LabelSelector | None = None) -> PodTerm:
        return PodTerm(NODE_POOL, LabelSelector({}, list(expressions)), namespace_selector=namespaces)

    def adding(rule: PodAffinity | None, *terms: PodTerm) -> PodAffinity:
        own = rule.required if rule else []
        return PodAffinity([*own, *(each for each in terms if each not in own)])

    tenants = LabelSelector({}, [Expression(NAMESPACE_NAME, "NotIn", ["kube-system"])])
    peers = term(Expression(key, "In", replica), Expression(CLUSTER, "In", cluster))
    siblings = term(Expression(key, "NotIn", replica), Expression(CLUSTER, "In", cluster))
    strangers = term(Expression(CLUSTER, "NotIn", cluster), Expression(key, "Exists"), namespaces=tenants)
    own = pod.spec.affinity or Affinity()
    affinity = Affinity(
        own.node_affinity, adding(own.pod_affinity, peers), adding(own.pod_anti_affinity, siblings, strangers)
    )
    return replace(pod, spec=replace(pod.spec, affinity=affinity))
