"""The part of the fit test that depends on other pods: those that run, and members of the gang already planned."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from berth.engine.arrays import Ints, Mask
from berth.engine.state.affinity_index import AffinityIndex
from berth.engine.state.assignment import Assignment
from berth.model.affinity import AFFINITY, ANTI_AFFINITY, HOSTNAME, SPREAD, PodAffinityRules, SpreadConstraint
from berth.model.node_info import NodeInfo

MayGo: TypeAlias = Callable[[Assignment], bool | None]

_OWN, _THEIRS = f"its {ANTI_AFFINITY}", f"another pod's {ANTI_AFFINITY}"


class SpreadCounts(NamedTuple):
    """The pods that one spread rule counts."""

    rule: SpreadConstraint
    domain_of: Ints
    """By node."""
    domains: Ints
    """Those that have a node which counts."""
    pods: Ints
    """By domain."""

    def excess(self, nodes: Ints) -> Ints:
        """How far the domain of each node is above the emptiest."""
        least = self.pods[self.domains].min() if len(self.domains) >= self.rule.min_domains else 0
        above: Ints = self.pods[self.domain_of[nodes]] - least
        return above


class AffinityFilter:
    """Pods are given as arrays of node numbers, with one entry for each pod. Masks are by node number too.

    Pods for which `may_go` holds repel nobody, if their eviction is a fair remedy or they are `going` anyway.
    Those in `gone` attract nobody.
    """

    def __init__(
        self,
        affinity_index: AffinityIndex,
        may_go: MayGo | None = None,
        gone: Container[str] = (),
        going: MayGo | None = None,
    ) -> None:
        self._going = going
        self._affinity_index, self._nodes, self._may_go, self._gone = affinity_index, affinity_index.nodes, may_go, gone
        self._size = len(self._nodes.number_of)
        self._planned: list[tuple[PodAffinityRules, Ints]] = []
        self._repelled: dict[PodAffinityRules, dict[str, Mask]] = {}
        self._followed: dict[PodAffinityRules, Ints] = {}
        self._counted: dict[SpreadConstraint, Ints] = {}

    def numbers(self, nodes: Iterable[NodeInfo]) -> Ints:
        if nodes is self._nodes.own:
            return np.arange(len(self._nodes.own))
        return self.named(node.name for node in nodes)

    def named(self, nodes: Iterable[str]) -> Ints:
        number_of = self._nodes.number_of
        return np.array([number_of[node] for node in nodes if node in number_of], np.int64)

    def domains(self, key: str) -> Ints:
        """A number for each node's domain, or -1 where it lacks the label."""
        return self._nodes.node_filter.domains(key)

    def plan(self, affinity: PodAffinityRules, nodes: Ints) -> None:
        self._planned.append((affinity, nodes))

    @contextmanager
    def planning(self, affinity: PodAffinityRules, nodes: Ints) -> Iterator[None]:
        self.plan(affinity, nodes)
        try:
            yield
        finally:
            self._planned.pop()

    def checks(self, affinity: PodAffinityRules) -> Iterator[tuple[str, Mask]]:
        """Each rule's name, and the nodes that pass it for one more pod."""
        yield from ((title, ~nodes) for title, nodes in self._repelled_from(affinity).items())
        if affinity.near:
            yield f"its {AFFINITY}", self._near(affinity)
        for counted in self.spread_counts(affinity):
            even = (
                counted.excess(np.arange(self._size)) + counted.rule.pods.has(affinity.pod_labels) <= counted.rule.skew
            )
            yield f"its {SPREAD} on {counted.rule.key}", even & (counted.domain_of >= 0)

    def unrepelled(self, affinity: PodAffinityRules) -> Mask:
        """The nodes that anti-affinity leaves. Planning more pods can only take from them."""
        shunned: dict[str, list[Ints]] = {}
        for other, nodes in self._planned:
            for _, key in _clashes(affinity, other):
                shunned.setdefault(key, []).append(nodes)
        masks = [self._beside(key, np.concatenate(nodes)) for key, nodes in shunned.items()]
        return ~self._any([*masks, *self._repelled_from(affinity).values()])

    def allowed(self, affinity: PodAffinityRules) -> Mask:
        """Where such pods may be, evenness aside: that depends on where all of them go."""
        nodes = self.unrepelled(affinity)
        for rule in affinity.even:
            nodes &= self.domains(rule.key) >= 0
        return nodes & self._near(affinity) if affinity.near else nodes

    def binds(self, affinity: PodAffinityRules) -> bool:
        return bool(affinity.fields or self._repelled_from(affinity))

    def has_leader(self, affinity: PodAffinityRules) -> bool:
        leaders = self._leaders(affinity)
        return any((self.domains(term.key)[leaders] >= 0).any() for term in affinity.near)

    def goes_first(self, affinity: PodAffinityRules) -> bool:
        """A pod that follows its like may go anywhere while there is none. The rest must then join it."""
        return follows(affinity, affinity) and not self.has_leader(affinity)

    def admits(self, affinity: PodAffinityRules, nodes: Ints) -> bool:
        """Whether these like pods may be planned next, evenness aside."""
        for key in affinity.shuns(affinity):
            domains = self.domains(key)[nodes]
            if len(np.unique(domains[domains >= 0])) < np.count_nonzero(domains >= 0):
                return False
        if self.goes_first(affinity) and any(np.ptp(self.domains(term.key)[nodes]) for term in affinity.near):
            return False
        return bool(self.allowed(affinity)[nodes].all())

    def is_even(self) -> bool:
        """Whether each planned pod would pass its spread rules if it were the last to come."""
        return all(
            (counted.excess(nodes) <= counted.rule.skew).all()
            for affinity, nodes in self._planned
            for counted in self.spread_counts(affinity)
        )

    def accepts(self, pods: Mapping[PodAffinityRules, Ints]) -> bool:
        """Whether these pods can arrive one after another. They are left planned."""
        waiting = dict(pods)
        while affinity := next((affinity for affinity, nodes in waiting.items() if self.admits(affinity, nodes)), None):
            self.plan(affinity, waiting.pop(affinity))
        return not waiting and self.is_even()

    def rivals(self, affinity: PodAffinityRules, nodes: Ints) -> Iterator[Assignment]:
        """The pods for which `may_go` holds, and whose anti-affinity keeps these pods from these nodes."""
        for _, key, assignment, goes in self._clashing(affinity):
            if goes and self._beside(key, nodes)[self.named([assignment.node])].any():
                yield assignment

    def spread_counts(self, affinity: PodAffinityRules) -> list[SpreadCounts]:
        return [self._spread_counts_of(rule) for rule in affinity.even]

    def _spread_counts_of(self, rule: SpreadConstraint) -> SpreadCounts:
        if rule not in self._counted:
            present = self._present(lambda other: rule.pods.has(other.pod_labels))
            self._counted[rule] = self.named(assignment.node for assignment in present if not assignment.leaving)
        planned = (nodes for other, nodes in self._planned if rule.pods.has(other.pod_labels))
        nodes = np.concatenate([self._counted[rule], *planned])
        domain_of, counted = self.domains(rule.key), self._nodes.node_filter.allowed(rule.nodes)
        pods = np.bincount(domain_of[nodes[counted[nodes]]], minlength=self._size + 1)
        return SpreadCounts(rule, domain_of, np.unique(domain_of[counted]), pods)

    def _near(self, affinity: PodAffinityRules) -> Mask:
        if self.goes_first(affinity):
            return ~self._any(self.domains(term.key) < 0 for term in affinity.near)
        leaders = self._leaders(affinity)
        return ~self._any(~self._beside(term.key, leaders) for term in affinity.near)

    def _leaders(self, affinity: PodAffinityRules) -> Ints:
        if affinity not in self._followed:
            self._followed[affinity] = self.named(b.node for b in self._present(lambda other: follows(affinity, other)))
        return np.concatenate(
            [self._followed[affinity], *(at for other, at in self._planned if follows(affinity, other))]
        )

    def _present(self, wanted: Callable[[PodAffinityRules], bool]) -> Iterator[Assignment]:
        """Reserved pods attract nobody, since they may never come. They do count for anti-affinity."""
        for affinity, assignments in self._affinity_index.residents.items():
            if wanted(affinity):
                yield from (b for b in assignments.values() if not b.reserved and b.uid not in self._gone)

    def _repelled_from(self, affinity: PodAffinityRules) -> dict[str, Mask]:
        if affinity not in self._repelled:
            nodes: dict[str, dict[str, list[str]]] = {}
            for title, key, assignment, goes in self._clashing(affinity):
                if not goes:
                    nodes.setdefault(title, {}).setdefault(key, []).append(assignment.node)
            self._repelled[affinity] = {
                title: self._any(self._beside(key, self.named(names)) for key, names in by_key.items())
                for title, by_key in sorted(nodes.items())
            }
        return self._repelled[affinity]

    def _clashing(self, affinity: PodAffinityRules) -> Iterator[tuple[str, str, Assignment, bool]]:
        for other, assignments in self._affinity_index.residents.items():
            for title, key in (clashes := _clashes(affinity, other)):
                for assignment in assignments.values():
                    # A pod's own anti-affinity may justify evictions on its node, but not across a whole zone.
                    fair = (_THEIRS, key) in clashes or key == HOSTNAME or not assignment.running
                    fair = fair or bool(self._going and self._going(assignment))
                    yield title, key, assignment, bool(self._may_go and fair and self._may_go(assignment))

    def _beside(self, key: str, nodes: Ints) -> Mask:
        """The nodes that share a domain with one of these."""
        domains = self.domains(key)
        occupied = np.zeros(self._size + 1, bool)
        occupied[domains[nodes]] = True
        occupied[-1] = False
        return occupied[domains]

    def _any(self, masks: Iterable[Mask]) -> Mask:
        result = np.zeros(self._size, bool)
        for mask in masks:
            result |= mask
        return result


follows = lru_cache(maxsize=1 << 15)(PodAffinityRules.follows)


@lru_cache(maxsize=1 << 15)
def _clashes(affinity: PodAffinityRules, other: PodAffinityRules) -> tuple[tuple[str, str], ...]:
    """Whose rule keeps the two apart, and on which key."""
    return (*((_OWN, key) for key in affinity.shuns(other)), *((_THEIRS, key) for key in other.shuns(affinity)))
