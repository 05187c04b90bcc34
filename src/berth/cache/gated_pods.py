"""Follows the pods that come through GKE's gate, from their arrival until kube-scheduler has bound them."""

from msgspec.structs import replace

from berth.cache.nodes import NodeCache
from berth.cache.pods import PodCache
from berth.cache.source import Source
from berth.engine.engine import Engine
from berth.model.reasons import GATHER_SECONDS, Gathering
from berth.translate.objects.core import Pod
from berth.translate.workloads.gang_keys import is_gate_gang
from berth.translate.workloads.spec.gke_gate import is_gated, pinned_to


class GatedPods:
    def __init__(self, engine: Engine, pod_cache: PodCache, nodes: NodeCache, source: Source) -> None:
        self._engine, self._pods, self._nodes, self._settings = engine, pod_cache, nodes, source.settings
        self._more_may_come = not source.is_complete
        self.unbound: dict[str, Pod] = {}
        self._gathering: set[str] = set()
        self._since: dict[str, float] = {}
        self._deciding = False

    def put(self, pod: Pod) -> None:
        """For a pod that has the gate, or was pinned when its gate was lifted."""
        is_new = pod.identity not in self._pods.by_uid
        self._pods.put_pod(self._track_pin(pod))
        if is_new:
            self._wait_for_gang(pod)

    def _track_pin(self, pod: Pod) -> Pod:
        """Returns the pod as it is to be scheduled. One that is pinned can go nowhere else, so it counts as bound."""
        uid, spec, settings = pod.identity, pod.spec, self._settings
        self.unbound.pop(uid, None)
        node = pinned_to(spec) if not spec.node_name and not spec.scheduling_gates else None
        if node and spec.scheduler_name not in settings.scheduler_names:
            if pod.active:
                self.unbound[uid] = pod
            if self._is_own_pin(uid, node):
                pod = replace(pod, spec=replace(spec, node_name=node))
        return pod

    def _wait_for_gang(self, pod: Pod) -> None:
        """Hold back a new gated pod whose gang states no size, since more of its pods may follow."""
        uid = pod.identity
        if self._more_may_come and is_gated(pod.spec) and self._lacks_a_size(uid):
            self._gathering.add(uid)
            self._pods.take_back(uid, Gathering("pods with the same gate"))

    def forget(self, pod: Pod) -> None:
        self.unbound.pop(pod.identity, None)

    def check(self, now: float) -> None:
        if not self._deciding:  # After a restart, a pinned pod does not show when it was placed, so count from now.
            for assignment in filter(None, map(self._pods.assignment, self.unbound)):
                self._engine.put_assignment(assignment._replace(started=now))
        self._deciding = True
        self._since = {uid: self._since.get(uid, now) for uid in (*self._gathering, *self.unbound)}
        for uid in sorted(self._gathering):
            if now >= self._since[uid] + GATHER_SECONDS:
                self._gathering.remove(uid)
                del self._since[uid]
                self._pods.lift_refusal(uid)

    def stranded(self, now: float) -> list[tuple[Pod, str]]:
        """The pinned pods that are not going to be bound, and why."""
        found, timeout = [], self._settings.pin_timeout
        for uid, pod in self.unbound.items():
            node = pinned_to(pod.spec)
            if node not in self._nodes.items:
                found.append((pod, f"It is pinned to node {node}, which has gone."))
            elif now >= self._since.get(uid, now) + timeout:
                said = next((each.message for each in pod.status.conditions if each.reason == "Unschedulable"), "")
                why = f"{pod.spec.scheduler_name} did not bind it to node {node} within {timeout:g} s. {said}"
                found.append((pod, why.strip()))
        return found

    def _is_own_pin(self, uid: str, node: str) -> bool:
        """Whether Berth wrote this pin, since a forged one would hold a node. Pins found at startup are trusted."""
        assignment = self._pods.assignment(uid)
        return not self._deciding or (assignment is not None and assignment.node == node)

    def _lacks_a_size(self, uid: str) -> bool:
        info = self._pods.by_uid.get(uid)
        return info is not None and is_gate_gang(info.gang) and not info.annotations.gang_size
