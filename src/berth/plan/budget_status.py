"""The status that Kubernetes' disruption controller would give a PodDisruptionBudget that comes from a file."""

import math
import re
from collections.abc import Callable, Iterable
from fractions import Fraction

from berth.model.errors import BadInput, located, quoted, suggestion
from berth.translate.objects.core import ALWAYS_ALLOW, IF_HEALTHY_BUDGET, BudgetStatus, Object, Pod, PodDisruptionBudget
from berth.translate.objects.selectors import read_selector, selects
from berth.translate.workloads.operators.apps import ReplicaSet, StatefulSet

_POLICIES = (IF_HEALTHY_BUDGET, ALWAYS_ALLOW)

_WITHOUT_SCALE = frozenset({"Job", "DaemonSet", "Node", "MPIJob", "RayCluster"})
"""Owners that have no `scale` subresource, from which the controller would read how many pods to expect."""


def check_budget(budget: PodDisruptionBudget) -> None:
    spec = budget.spec
    with located("spec"):
        for value in (spec.min_available, spec.max_unavailable):
            _pods(value or 0, 0)
        if spec.unhealthy_pod_eviction_policy not in (None, *_POLICIES):
            policy = spec.unhealthy_pod_eviction_policy or ""
            raise BadInput(f"{quoted(policy)} is not an unhealthyPodEvictionPolicy; {suggestion(policy, _POLICIES)}")


def status_of(budget: PodDisruptionBudget, objects: Iterable[Object], is_ready: Callable[[Pod], bool]) -> BudgetStatus:
    """`objects` are all the pods and workloads that there are."""
    spec, status = budget.spec, BudgetStatus(0, observed_generation=budget.metadata.generation)
    if not spec.selector:
        return status
    objects = [item for item in objects if item.metadata.namespace == budget.metadata.namespace]
    selector = read_selector(spec.selector)
    pods = [pod for pod in objects if isinstance(pod, Pod) and selects(selector, pod.metadata.labels)]
    if spec.max_unavailable is None and isinstance(spec.min_available, int):
        expected, status.desired_healthy = len(pods), spec.min_available
    elif (expected := _scale(pods, objects)) == 0:
        return status
    elif spec.max_unavailable is not None:
        status.desired_healthy = max(0, expected - _pods(spec.max_unavailable, expected))
    elif spec.min_available is not None:
        status.desired_healthy = _pods(spec.min_available, expected)
    else:
        return status
    going = budget.status.disrupted_pods
    status.current_healthy = sum(pod.active and is_ready(pod) and pod.metadata.name not in going for pod in pods)
    status.disruptions_allowed = max(0, status.current_healthy - status.desired_healthy)
    return status


def _scale(pods: list[Pod], objects: list[Object]) -> int:
    """How many pods their owners want. It is 0 if any owner cannot say, and the budget then allows nothing."""
    sets = (item for item in objects if isinstance(item, ReplicaSet | StatefulSet))
    replicas = {(item.KIND, item.metadata.name): item.spec.replicas for item in sets}
    known, others = {}, 0
    for pod in pods:
        owner = next(((each.kind, each.name) for each in pod.metadata.owner_references), None)
        if owner and owner[0] in _WITHOUT_SCALE:
            return 0
        if owner in replicas:
            known[owner] = replicas[owner]
        elif owner or not pod.metadata.uid:  # Its owner is not in the input, or it was written by hand without one.
            others += pod.active
    return sum(known.values()) + others


def _pods(value: int | str, expected: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}%?", text := str(value)):
        raise BadInput(f"{quoted(text)} is not a number of pods; write it like 2 or 50%")
    return math.ceil(Fraction(int(text[:-1]) * expected, 100)) if text.endswith("%") else int(text)
