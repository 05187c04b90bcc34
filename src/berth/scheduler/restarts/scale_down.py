"""Tells a pod that its controller has deleted on purpose, in a scale-down or a rolling update, from a lost one."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec

from berth.cache.cluster import Cluster
from berth.cache.lineage import controller_of
from berth.cache.pods import PodCache
from berth.kube.api import Api
from berth.model.errors import BadInput
from berth.scheduler.restarts.decision import Member
from berth.translate.objects.core import Object, Part, seconds
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.operators import key_of
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import Job, pods_wanted
from berth.translate.workloads.pod_info import PodInfo, gang_in_workload, recorded_size


class _Listing(Part):
    items: tuple[Object, ...] = ()


def no_longer_needed(cluster: Cluster, gang: str, deleted: Sequence[Member]) -> Iterator[Member]:
    """Those of a gang's deleted pods that leave it, or their workload, with all the pods that it should have."""
    if not deleted:
        return
    metadata, pods = (each.pod.metadata for each in deleted), cluster.pods
    since = min(seconds(each.deletion_timestamp) - each.deletion_grace_period_seconds for each in metadata)
    left = [info for info in bound_members(cluster, gang) if _remains(info, since) or not info.active]
    # Where a gang has grown, only its newest pods record its size, and those may be the deleted ones.
    is_whole = 0 < max(map(recorded_size, (*left, *(each.info for each in deleted)))) <= len(left)
    alike: dict[tuple[str, str], list[Member]] = {}
    for each in deleted:
        controller = controller_of(pods.owners, each.pod)
        alike.setdefault((controller.identity if controller else "", _role(each.info)), []).append(each)
    for some in alike.values():
        with suppress(BadInput):
            has_shrunk = _meets_spec(pods, some[0].info, since)
            yield from (each for each in some if has_shrunk or (is_whole and not each.fatal))


def bound_members(cluster: Cluster, gang: str) -> list[PodInfo]:
    """Those that run or have succeeded, and the optional members that have taken the places of others."""
    gangs = cluster.pods.gangs
    optional = (info for key in cluster.engine.optional_members(gang) for info in gangs.get(key, {}).values())
    promoted = (i for i in optional if i.membership and gang_in_workload(i.membership, i.annotations)[0] == gang)
    bound = (info for info in (*gangs.get(gang, {}).values(), *promoted) if info.pod.spec.node_name)
    return [info for info in bound if info.active or info.pod.status.phase == "Succeeded"]


async def has_newer_spec(api: Api, item: Workload) -> bool:
    """Pods and workloads have separate watches, so a pod's deletion can be seen before the edit that led to it."""
    meta = item.metadata
    # The scheduler may list workloads, but not get them.
    named = {"fieldSelector": f"metadata.name={meta.name}"}
    listing = await api.request("GET", KINDS[type(item)].path(meta.namespace), params=named)
    return any(each.metadata.generation > meta.generation for each in msgspec.json.decode(listing, type=_Listing).items)


def _meets_spec(pods: PodCache, deleted: PodInfo, since: float) -> bool:
    """Whether its controller has as many other pods from its template as it wants."""
    controller, role = controller_of(pods.owners, deleted.pod), _role(deleted)
    if not controller:  # Of a kind that Berth does not read, as Volcano's Job is. Its PodGroup has the size.
        peers = [info for info in pods.gangs.get(deleted.gang, {}).values() if _remains(info, since)]
        return 0 < max((info.annotations.gang_size or 0 for info in peers), default=0) <= len(peers)
    own = [info for pod in pods.owners.pods(key_of(controller)) if (info := pods.by_uid.get(pod.identity))]
    peers = [info for info in own if _remains(info, since)]
    if isinstance(controller, Job):
        return len(peers) >= pods_wanted(controller)
    wanted = sum(each.size for each in controller.pod_sets() if each.where == role)
    if controller.RUNS_TO_COMPLETION:
        peers += (info for info in own if info.pod.status.phase == "Succeeded")
    return sum(_role(info) == role for info in peers) >= wanted


def _remains(info: PodInfo, since: float) -> bool:
    """Whether it is active, and is no replacement for a pod that was deleted at that time."""
    may_be_pending = info.optional_in or info.annotations.elastic
    is_older = seconds(info.pod.metadata.creation_timestamp) <= since
    return info.active and is_older and bool(info.pod.spec.node_name or may_be_pending)


def _role(info: PodInfo) -> str:
    return info.membership.role if info.membership else ""
