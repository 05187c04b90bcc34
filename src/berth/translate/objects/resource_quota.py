"""ResourceQuota: what it has left, and what it charges for a pod."""

from collections import Counter
from typing import ClassVar

from msgspec import field

from berth.model.quantity import parse_quantity
from berth.translate.objects.core import Kind, Object, Part, Pod
from berth.translate.objects.pod_resources import pod_limits, pod_requests

_COUNTS = ("pods", "count/pods")


class _Scope(Part):
    scope_name: str = ""
    operator: str = "Exists"
    values: list[str] = []


class _ScopeSelector(Part):
    match_expressions: list[_Scope] = []


class _Spec(Part):
    scopes: list[str] = []
    scope_selector: _ScopeSelector = field(default_factory=_ScopeSelector)


class _Status(Part):
    hard: dict[str, str] = {}
    used: dict[str, str] = {}


class ResourceQuota(Object):
    KIND: ClassVar = "ResourceQuota"

    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    def limits(self) -> dict[str, int]:
        return {key: parse_quantity(_resource(key), text) for key, text in self.status.hard.items()}

    def left(self) -> dict[str, int]:
        used = self.status.used
        return {key: hard - parse_quantity(_resource(key), used.get(key, "0")) for key, hard in self.limits().items()}

    def charge(self, pod: Pod) -> Counter[str]:
        scopes = (*map(_Scope, self.spec.scopes), *self.spec.scope_selector.match_expressions)
        if not all(_is_in(pod, scope) for scope in scopes):
            return Counter()
        requests, limits = pod_requests(pod) | dict.fromkeys(_COUNTS, 1), pod_limits(pod.spec)
        amounts = {
            key: (limits if key.startswith("limits.") else requests).get(_resource(key), 0) for key in self.status.hard
        }
        return +Counter(amounts)


KIND = Kind(ResourceQuota, "v1", "resourcequotas")


def _resource(key: str) -> str:
    return key.removeprefix("requests.").removeprefix("limits.")


def _is_in(pod: Pod, scope: _Scope) -> bool:
    spec, name = pod.spec, scope.scope_name
    if name == "PriorityClass":
        given = spec.priority_class_name
        found = given in scope.values if scope.operator in ("In", "NotIn") else bool(given)
        return found == (scope.operator in ("In", "Exists"))
    if name.endswith("Terminating"):
        return (spec.active_deadline_seconds is not None) == (name == "Terminating")
    if name.endswith("BestEffort"):
        return pod_requests(pod).keys().isdisjoint(("cpu", "memory")) == (name == "BestEffort")
    if name == "CrossNamespacePodAffinity" and spec.affinity:
        rules = filter(None, (spec.affinity.pod_affinity, spec.affinity.pod_anti_affinity))
        return any(term.namespaces or term.namespace_selector for rule in rules for term in rule.required)
    return False
