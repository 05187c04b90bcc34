"""Finds the gang that a pod ran in, after the cache has taken it out of its workload for having ended."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec import structs

from berth.cache.cluster import Cluster
from berth.model.errors import BadInput
from berth.translate.objects.core import Pod
from berth.translate.workloads.operators import WorkloadKey
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.membership import Membership, match_pods
from berth.translate.workloads.pod_info import PodInfo, salvage_pod_info


def has_lost_membership(info: PodInfo) -> bool:
    return bool(info.membership and not info.membership.pod_set)


def as_they_ran(cluster: Cluster, infos: Iterable[PodInfo]) -> Iterator[PodInfo]:
    """Each workload is matched once for all its pods, since that takes time in proportion to its size."""
    owners, facts = cluster.pods.owners, cluster.admission_facts().cluster
    by_workload: dict[WorkloadKey, list[PodInfo]] = {}
    for info in infos:
        if has_lost_membership(info) and (key := owners.owner(info.pod)):
            by_workload.setdefault(key, []).append(info)
        else:
            yield info
    for key, some in by_workload.items():
        workload, found = owners.workloads.get(key), {}
        if workload and not workload.finished:
            with suppress(BadInput):
                found = _memberships(workload, [info.pod for info in some], owners.pods(key))
        for info in some:
            with suppress(BadInput):
                membership = found.get(info.pod.identity, info.membership)
                info = salvage_pod_info(info.pod, owners.job_of(info.pod), facts, membership)
            yield info


def _memberships(workload: Workload, ended: list[Pod], pods: list[Pod]) -> dict[str, Membership]:
    """The active pods are matched too, since they decide which of the ended ones were optional."""
    left = {pod.identity: Pod(structs.replace(pod.metadata, deletion_timestamp=None), pod.spec) for pod in ended}
    others = [pod for pod in pods if pod.active and pod.identity not in left]
    found: dict[str, Membership] = {}
    while left:
        matched = match_pods(workload, [*left.values(), *others], lambda _: None).memberships
        placed = {uid: matched[uid] for uid in left if uid in matched and matched[uid].pod_set}
        if not placed and not others:
            break
        # Pods that had the same place one after another, as a launcher's attempts do, are matched in turn.
        found, left, others = found | placed, {uid: pod for uid, pod in left.items() if uid not in placed}, []
    return found
