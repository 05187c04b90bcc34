"""PodDisruptionBudgets, read as the Eviction API reads them, so that only evictions which it allows are planned."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from berth.model.errors import located
from berth.model.node_rules import Requirement
from berth.translate.objects.core import ALWAYS_ALLOW, Pod, PodDisruptionBudget
from berth.translate.objects.selectors import read_selector, selects

_SEVERAL = "several"
"""The key of a budget that allows nothing: the API server refuses to evict a pod that more than one budget covers."""

_MOST_DISRUPTED_PODS = 2000
"""The API server refuses while the disruption controller has yet to confirm more evictions than this."""


class _Budget(NamedTuple):
    item: PodDisruptionBudget
    selector: tuple[Requirement, ...]

    @property
    def key(self) -> str:
        return f"{self.item.metadata.namespace}/{self.item.metadata.name}"

    @property
    def allowed(self) -> int:
        status = self.item.status
        stale = status.observed_generation < self.item.metadata.generation
        if stale or len(status.disrupted_pods) > _MOST_DISRUPTED_PODS:
            return 0
        return max(0, status.disruptions_allowed or 0)

    @property
    def ignores_unready_pods(self) -> bool:
        policy, status = self.item.spec.unhealthy_pod_eviction_policy, self.item.status
        return policy == ALWAYS_ALLOW or status.current_healthy >= status.desired_healthy > 0


class Budgets:
    def __init__(self, is_ready: Callable[[Pod], bool]) -> None:
        self._is_ready = is_ready
        self._by_namespace: dict[str, dict[str, _Budget]] = {}

    def objects(self) -> list[PodDisruptionBudget]:
        return [budget.item for some in self._by_namespace.values() for budget in some.values()]

    def put(self, item: PodDisruptionBudget) -> bool:
        """Returns whether `charged_for` may now answer differently."""
        before = self._by_namespace.get(item.metadata.namespace, {}).get(item.metadata.name)
        self.drop(item)
        if not item.spec.selector:  # Without one it covers nothing.
            return before is not None
        with located("spec"):
            new = _Budget(item, read_selector(item.spec.selector))
        self._by_namespace.setdefault(item.metadata.namespace, {})[item.metadata.name] = new
        return not before or (before.selector, before.ignores_unready_pods) != (new.selector, new.ignores_unready_pods)

    def drop(self, item: PodDisruptionBudget) -> None:
        some = self._by_namespace.get(item.metadata.namespace, {})
        if some.pop(item.metadata.name, None) and not some:
            del self._by_namespace[item.metadata.namespace]

    def charged_for(self, pod: Pod) -> tuple[str, ...]:
        """The keys of the budgets that must each have a disruption left for the pod to be evicted."""
        if not pod.active or pod.status.phase == "Pending" or not (budgets := self._covering(pod)):
            return ()
        if len(budgets) > 1:
            return (_SEVERAL,)
        return () if budgets[0].ignores_unready_pods and not self._is_ready(pod) else (budgets[0].key,)

    def allowed_disruptions(self) -> dict[str, int]:
        budgets = (budget for some in self._by_namespace.values() for budget in some.values())
        return {_SEVERAL: 0} | {budget.key: budget.allowed for budget in budgets}

    def allow(self, victims: Iterable[Pod], uncounted: Iterable[Pod] = ()) -> bool:
        """Whether all the victims can be evicted. The API server is asked one pod at a time, and cannot say.

        `uncounted` are being evicted already, and the budgets' statuses may not show that yet.
        """
        allowed = self.allowed_disruptions()
        wanted, spent = (Counter(key for pod in pods for key in self.charged_for(pod)) for pods in (victims, uncounted))
        return all(count + spent[key] <= allowed[key] for key, count in wanted.items())

    def spend(self, victim: Pod) -> None:
        """Count an eviction, where there is no API server to do it."""
        for budget in self._covering(victim) if self._is_ready(victim) else ():
            status = budget.item.status
            status.disruptions_allowed = (status.disruptions_allowed or 0) - 1

    def _covering(self, pod: Pod) -> list[_Budget]:
        some = self._by_namespace.get(pod.metadata.namespace, {}).values()
        return [budget for budget in some if selects(budget.selector, pod.metadata.labels)]
