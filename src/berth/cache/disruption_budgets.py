"""PodDisruptionBudgets, so that evictions are planned with them in view."""

import math
import re
from collections.abc import Collection, Iterable
from fractions import Fraction

from berth.model.errors import BadInput, located, quoted
from berth.model.node_rules import Requirement
from berth.translate.objects.core import Pod, PodDisruptionBudget
from berth.translate.objects.selectors import read_selector, selects


class Budgets:
    def __init__(self) -> None:
        self._by_namespace: dict[str, dict[str, tuple[PodDisruptionBudget, tuple[Requirement, ...]]]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_namespace)

    def objects(self) -> list[PodDisruptionBudget]:
        return [budget for some in self._by_namespace.values() for budget, _ in some.values()]

    def put(self, budget: PodDisruptionBudget) -> None:
        self.drop(budget)
        with located("spec"):
            _allowed_by_spec(budget, 0)
            if budget.spec.selector:  # Without one it covers nothing.
                selector = read_selector(budget.spec.selector)
                self._by_namespace.setdefault(budget.metadata.namespace, {})[budget.metadata.name] = budget, selector

    def drop(self, budget: PodDisruptionBudget) -> None:
        some = self._by_namespace.get(budget.metadata.namespace, {})
        if some.pop(budget.metadata.name, None) and not some:
            del self._by_namespace[budget.metadata.namespace]

    def covering(self, pod: Pod) -> tuple[str, ...]:
        """The keys of the budgets that its eviction would count against."""
        some = self._by_namespace.get(pod.metadata.namespace, {}).values()
        return tuple(_key(budget) for budget, selector in some if selects(selector, pod.metadata.labels))

    def allowed_disruptions(self) -> dict[str, int]:
        return {_key(budget): budget.status.disruptions_allowed or 0 for budget in self.objects()}

    def allow(self, victims: Collection[Pod]) -> bool:
        """Whether all of them can be evicted. The API server is asked one pod at a time, and cannot say."""
        for namespace in {pod.metadata.namespace for pod in victims}:
            for budget, selector in self._by_namespace.get(namespace, {}).values():
                left = budget.status.disruptions_allowed or 0
                if _count(victims, namespace, selector) > max(0, left):
                    return False
        return True

    def spend(self, victim: Pod) -> None:
        """Count an eviction, where there is no API server to do it."""
        for budget, selector in self._by_namespace.get(victim.metadata.namespace, {}).values():
            if selects(selector, victim.metadata.labels):
                budget.status.disruptions_allowed = (budget.status.disruptions_allowed or 0) - 1

    def work_out_statuses(self, running: Collection[Pod]) -> None:
        """Work out disruptionsAllowed, as the disruption controller would, for budgets that come from a file."""
        for namespace, some in self._by_namespace.items():
            for budget, selector in some.values():
                if budget.status.disruptions_allowed is None:
                    budget.status.disruptions_allowed = _allowed_by_spec(budget, _count(running, namespace, selector))


def _key(budget: PodDisruptionBudget) -> str:
    return f"{budget.metadata.namespace}/{budget.metadata.name}"


def _count(pods: Iterable[Pod], namespace: str, selector: tuple[Requirement, ...]) -> int:
    return sum(pod.metadata.namespace == namespace and selects(selector, pod.metadata.labels) for pod in pods)


def _allowed_by_spec(budget: PodDisruptionBudget, pods: int) -> int:
    def number(value: int | str) -> int:
        if not re.fullmatch(r"[0-9]{1,9}%?", text := str(value)):
            raise BadInput(f"{quoted(text)} is not a number of pods; write it like 2 or 50%")
        return math.ceil(Fraction(int(text[:-1]) * pods, 100)) if text.endswith("%") else int(text)

    if budget.spec.max_unavailable is not None:
        return number(budget.spec.max_unavailable)
    return pods - number(budget.spec.min_available or 0)
