"""The ranks of a workload's pods as `berth explain` and `berth logs` show them."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from berth.model.errors import BadInput
from berth.translate.objects.core import Pod
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import Job
from berth.translate.workloads.operators.membership import Membership, match_pods
from berth.translate.workloads.pod_info import PodInfo
from berth.translate.workloads.ranks import workload_ranks


def report_ranks(infos: Sequence[PodInfo], workload: Workload | None, jobs: Collection[Job]) -> dict[str, int]:
    """By UID. `workload` is the operator's object that made the pods, if there is one and it could be read."""
    if workload:
        with suppress(BadInput):  # The scheduler reports a faulty spec on the pods.
            memberships = _memberships(workload, [info.pod for info in infos], jobs)
            infos = [replace(info, membership=memberships.get(info.pod.identity, Membership())) for info in infos]
    return workload_ranks(infos)


def _memberships(workload: Workload, pods: Collection[Pod], jobs: Collection[Job]) -> dict[str, Membership]:
    """As the scheduler has them. A pod that has ended keeps the place that it had, unless another has taken it."""
    current = match_pods(workload, pods, {job.metadata.name: job for job in jobs}.get).memberships
    taken = {(each.gang, each.rank) for each in current.values()}
    revived = [Pod(structs.replace(pod.metadata, deletion_timestamp=None), pod.spec) for pod in pods]
    for uid, former in match_pods(workload, revived, lambda _: None).memberships.items():
        if uid not in current and (former.gang, former.rank) not in taken:
            current[uid] = former
            taken.add((former.gang, former.rank))
    return current
