"""Counts as borrowers the pods that a team runs beside accelerators without Berth.

Such a pod, whether another scheduler's or a DaemonSet's, takes CPU and memory that may be part of another team's seat.
An admission policy cannot tell, since it does not know where the pod will run. So the seat's owner may evict it.
"""

from berth.cache.pods import PodCache
from berth.cache.tenants import TenantCache
from berth.engine.engine import Engine
from berth.engine.state.assignment import Assignment, State
from berth.model.gang import ABOVE_ANY_CLASS, Capacity, SchedulingPolicy
from berth.translate.objects.core import Pod
from berth.translate.objects.pod_resources import pod_requests
from berth.translate.workloads.gang_keys import single_pod_gang
from berth.translate.workloads.pod_info import PodInfo, placed_at
from berth.translate.workloads.spec.device_request import device_resources

_MIRROR = "kubernetes.io/config.mirror"
"""On a static pod, which its kubelet goes on running when it is deleted."""

_SYSTEM_CRITICAL = 2_000_000_000
"""The policies refuse a team this priority, so a pod that has it is the cluster's own."""


class ForeignBorrowers:
    def __init__(self, engine: Engine, pods: PodCache, tenants: TenantCache) -> None:
        self._engine, self._pods, self._tenants = engine, pods, tenants
        self._candidates: dict[str, None] = {}
        self._changed: dict[str, None] = {}
        self._members: frozenset[str] = frozenset()
        self._reshapes = -1

    def put(self, pod: Pod) -> None:
        must_stay = _MIRROR in pod.metadata.annotations or (pod.spec.priority or 0) >= _SYSTEM_CRITICAL
        if not must_stay and (pod.comes_with_node or not self._pods.is_ours(pod)):
            self._candidates[pod.identity] = self._changed[pod.identity] = None

    def drop(self, pod: Pod) -> None:
        self._candidates.pop(pod.identity, None)
        self._changed.pop(pod.identity, None)

    def sync(self) -> None:
        """Separate from `put`, so that the pod's node, team and claims are known, whichever arrived first."""
        changed, self._changed = self._changed, {}
        members = frozenset().union(*self._tenants.namespaces.values())
        if not members and not self._members:
            return
        if members != self._members or self._reshapes != self._engine.reshapes:
            changed, self._members, self._reshapes = self._candidates, members, self._engine.reshapes
        for uid in changed:
            info, assignment = self._pods.by_uid.get(uid), self._engine.assignment(uid)
            if info and assignment and assignment.state is State.ASSUMED:
                self._review(info, assignment)

    def _review(self, info: PodInfo, assignment: Assignment) -> None:
        pod, was_made_one = info.pod, assignment.policy.is_foreign
        borrows = pod.metadata.namespace in self._members and self._is_beside_accelerators(pod, assignment)
        if borrows and not assignment.gang:
            assignment = assignment._replace(
                gang=info.gang if self._pods.is_ours(pod) else single_pod_gang(pod.identity),
                policy=SchedulingPolicy(info.tenant, ABOVE_ANY_CLASS, Capacity.BORROWED),
                started=placed_at(pod),
                budgets=self._pods.budgets.charged_for(pod),
                system=False,
            )
        elif was_made_one and not borrows:
            assignment = assignment._replace(gang=None, policy=SchedulingPolicy(), system=pod.comes_with_node)
        self._engine.put_assignment(assignment)

    def _is_beside_accelerators(self, pod: Pod, assignment: Assignment) -> bool:
        """A pod that has some is left to finish: the policies refuse new ones, so it is from before the team's time."""
        node = self._engine.nodes.get(assignment.node)
        has_some = device_resources(pod_requests(pod)) or (pod.spec.resource_claims and assignment.gpus)
        return bool(node and node.devices.gpus) and not has_some
